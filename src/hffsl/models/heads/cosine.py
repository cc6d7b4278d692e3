"""The head of HF-FSL: one weight vector for each class."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hffsl.models.arrays import FloatArray, convert_like, normalize_rows
from hffsl.models.heads.base import Head, LabeledBatches

if TYPE_CHECKING:
    from torch import Tensor

# For a class whose image count was not stored.
DEFAULT_IMAGE_COUNT = 5.0


@dataclass(frozen=True, eq=False)
class CosineHead(Head):
    """A score is the dot product of a unit embedding and a row of the (C, D) weights."""

    balance: float = 0.0
    """See `compute_norm_scales`."""
    statistics: FloatArray | None = None
    """(C, 2): each class's image count, and the norm of the sum of its embeddings."""
    expects_unit_embeddings = True

    def get_statistics(self) -> FloatArray:
        """Return `statistics`, or defaults for a head that has none."""
        default = np.full((self.class_count, 2), DEFAULT_IMAGE_COUNT, np.float32)
        return default if self.statistics is None else self.statistics

    @cached_property
    def compactness(self) -> FloatArray:
        """The squared norm of a class's mean embedding, minus that of classes of its size."""
        counts, norms = self._round_statistics()
        # Neither one image nor the default statistics say anything about a class's variance.
        is_measured = (counts > 1) & (norms != counts)
        counts, norms = counts[is_measured], norms[is_measured]
        # The expected value is linear in 1 / count.
        design, squares = np.vander(1 / counts, 2), np.square(norms / counts)
        residuals = np.zeros(self.class_count, np.float32)
        residuals[is_measured] = squares - design @ np.linalg.lstsq(design, squares)[0]
        return residuals.round(6)

    def get_norm_scales(self) -> FloatArray:
        """Return the (C, 1) imbalance correction that the weights include."""
        return compute_norm_scales(self.get_statistics()[:, 0], self.balance)

    def replace_directions(self, directions: FloatArray) -> Self:
        """Return a head with the (C, D) weights `directions`, corrected for imbalance."""
        return replace(self, weights=directions * self.get_norm_scales())

    def score[Array: (FloatArray, Tensor)](self, embeddings: Array) -> Array:
        scores: Array = embeddings @ convert_like(self.weights, embeddings).T
        return scores

    def add_embeddings(self, batches: LabeledBatches, class_count: int) -> Self:
        """A class's weight becomes the normalized mean of its old and new embeddings."""
        sums = np.zeros((class_count, self.weights.shape[1]), np.float32)
        new_counts = np.zeros(class_count, np.float32)
        for embeddings, labels in batches:
            for embedding, label in zip(embeddings, labels.tolist(), strict=True):
                sums[label] += embedding  # np.add.at is slower for rows.
            np.add.at(new_counts, labels, 1)
        padding = ((0, class_count - self.class_count), (0, 0))
        weights, statistics = np.pad(self.weights, padding), np.pad(self.get_statistics(), padding)
        rows = np.flatnonzero(new_counts)
        old_counts, old_norms = statistics[rows].T
        sums, counts = sums[rows], old_counts + new_counts[rows]
        # A class that exists keeps what fine-tuning and the hubness correction did to its norm.
        is_old, scales = old_counts > 0, compute_norm_scales(counts, self.balance)
        old_weights = weights[rows[is_old]]
        sums[is_old] += normalize_rows(old_weights) * old_norms[is_old, None]
        old_scales = compute_norm_scales(old_counts[is_old], self.balance)
        scales[is_old] *= np.linalg.norm(old_weights, axis=1, keepdims=True) / old_scales
        statistics[rows] = np.stack([counts, np.linalg.norm(sums, axis=1)], axis=1)
        weights[rows] = normalize_rows(sums) * scales
        return replace(self, weights=weights, statistics=statistics)

    def select_classes(self, indices: list[int]) -> Self:
        statistics = self.get_statistics()[indices]
        return replace(self, weights=self.weights[indices], statistics=statistics)

    def get_state(self) -> tuple[dict[str, FloatArray], dict[str, Any]]:
        counts, norms = self._round_statistics().tolist()
        fields = {"balance": self.balance, "image_counts": [*map(int, counts)], "sum_norms": norms}
        return {"weights": self.weights}, fields

    def _round_statistics(self) -> NDArray[np.float64]:
        """Return the (2, C) statistics with the precision that model.json has."""
        return self.get_statistics().astype(float).round(5).T


def compute_norm_scales(image_counts: FloatArray, balance: float) -> FloatArray:
    """Return the (C, 1) weight norms for classes with (C,) `image_counts`.

    The mean of few images is noisy, which lowers the scores of its class. A positive `balance`
    compensates with a larger norm.
    """
    return np.sqrt(1 + balance / image_counts.clip(1), dtype=np.float32)[:, None]

"""From class scores to probabilities, and to the decision whether an image's class is known."""

from typing import TYPE_CHECKING, Any, NamedTuple

from hffsl.models.arrays import FloatArray, compute_softmax

if TYPE_CHECKING:
    from torch import Tensor

NEIGHBOR_COUNT = 10
# Negative classes get closer as classes are added, so a contrast is valid within this factor only.
MAX_CLASS_COUNT_RATIO = 1.5


class Calibration(NamedTuple):
    """The field names are stored in model.json. No field changes which class is predicted."""

    scale: float
    """The inverse softmax temperature."""
    contrast: float = 0.0
    """See `compute_open_set_score`."""
    threshold: float = -1.0
    """The minimum open-set score of an image of a known class."""
    cosine_threshold: float = -1.0
    """The threshold for a contrast of 0."""
    fitted_classes: int = 0
    """The class count at which the contrast was fitted."""
    compactness_weight: float = 0.0
    """See `compute_open_set_score`."""

    def apply[Array: (FloatArray, Tensor)](
        self, scores: Array, top_scores: Array, compactness: Array
    ) -> tuple[Array, Any, Array]:
        """Return (N, C) probabilities, (N,) `known` flags and (N,) open-set scores.

        Args:
            scores: (N, C) scores from a head.
            top_scores: The highest 1 + NEIGHBOR_COUNT scores of each row, in descending order.
            compactness: (N,) `Head.compactness` of the class with the highest score.
        """
        open_set_scores = self.compute_open_set_score(top_scores, compactness)
        probabilities = compute_softmax(self.scale * scores)
        return probabilities, open_set_scores >= self.threshold, open_set_scores

    def compute_open_set_score[Array: (FloatArray, Tensor)](
        self, top_scores: Array, compactness: Array
    ) -> Array:
        """Return each row's highest score, less what an unknown-class sample would also reach.

        Where classes are dense, even that sample is near one of them, so `contrast` times the mean
        of the next scores is subtracted. And the images of a compact class score higher than those
        of a varied one, so it gets a penalty of `compactness_weight` times its `compactness`.
        """
        negatives = top_scores[:, 1 : 1 + NEIGHBOR_COUNT]
        density = self.contrast * negatives.sum(1) / max(1, negatives.shape[1])
        scores: Array = top_scores[:, 0] - density - self.compactness_weight * compactness
        return scores

    def adapt_to_class_count(self, class_count: int) -> "Calibration":
        """Return a calibration without the contrast, if that is invalid for `class_count`."""
        smaller, larger = sorted([class_count, self.fitted_classes])
        if self.contrast and larger > MAX_CLASS_COUNT_RATIO * smaller:
            return self._replace(contrast=0.0, threshold=self.cosine_threshold)
        return self

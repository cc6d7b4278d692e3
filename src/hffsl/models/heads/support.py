"""The head of the baselines, which keep the support embeddings instead of class weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hffsl.models.arrays import FloatArray
from hffsl.models.heads.base import Head, LabeledBatches

type ScoreFunction = Callable[[Tensor], Tensor]
"""From (N, d) query embeddings to (N, C) scores."""

MAX_SHOTS = 32
STATE_PREFIX = "baseline."


class Baseline(nn.Module, ABC):
    """A scoring rule. The same code scores a training episode and a catalog of any size."""

    def __init__(self, dim: int, scale: float) -> None:
        super().__init__()
        self.dim = dim
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    @property
    def scale(self) -> Tensor:
        """The factor from scores to logits."""
        return self.log_scale.exp()

    @abstractmethod
    def fit(self, support: Tensor) -> ScoreFunction:
        """Return the scoring function for the zero-padded (C, shots, d) `support`."""


@dataclass(frozen=True, eq=False)
class SupportHead(Head):
    """The weights are the support embeddings, zero-padded to (C, shots, D)."""

    baseline: Baseline = field(kw_only=True)
    expects_unit_embeddings = False

    @classmethod
    def from_state(cls, tensors: dict[str, FloatArray], method: str, baseline: Baseline) -> Self:
        """Invert `get_state`, and load the parameters of `baseline` from `tensors`."""
        state = {k: torch.from_numpy(tensors[STATE_PREFIX + k]) for k in baseline.state_dict()}
        baseline.load_state_dict(state)
        return cls(tensors["weights"], method, baseline=baseline.requires_grad_(False))

    def score[Array: (FloatArray, Tensor)](self, embeddings: Array) -> Array:
        """Score each view separately, and return the mean."""
        if isinstance(embeddings, np.ndarray):
            return self.score(torch.from_numpy(embeddings)).numpy()
        pairs = zip(self._score_functions, self._split_views(embeddings), strict=True)
        first, *others = (score_view(view) for score_view, view in pairs)
        return sum(others, first) / (1 + len(others)) if others else first

    def add_embeddings(self, batches: LabeledBatches, class_count: int) -> Self:
        """A class keeps at most MAX_SHOTS embeddings, and prefers new ones."""
        added: list[list[Tensor]] = [[] for _ in range(class_count)]
        for embeddings, labels in batches:
            for embedding, label in zip(torch.from_numpy(embeddings), labels.tolist(), strict=True):
                added[label].append(embedding[None])
        padding = (0, 0, 0, 0, 0, class_count - self.class_count)
        support = nn.functional.pad(torch.from_numpy(self.weights), padding)
        rows = zip(added, support, get_support_mask(support), strict=True)
        classes = [torch.cat([*new, old[mask]])[:MAX_SHOTS] for new, old, mask in rows]
        return replace(self, weights=pad_sequence(classes, True).numpy()) if classes else self

    def select_classes(self, indices: list[int]) -> Self:
        return replace(self, weights=self.weights[indices])

    def get_state(self) -> tuple[dict[str, FloatArray], dict[str, Any]]:
        state = self.baseline.state_dict(prefix=STATE_PREFIX)
        parameters = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        return {"weights": self.weights, **parameters}, {"balance": 0.0}

    @cached_property
    def _score_functions(self) -> list[ScoreFunction]:
        return [*map(self.baseline.fit, self._split_views(torch.from_numpy(self.weights)))]

    def _split_views(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        """Undo the scaling and the concatenation of `EmbeddingTransform`."""
        view_count = self.weights.shape[-1] // self.baseline.dim
        return torch.chunk(view_count**0.5 * embeddings, view_count, dim=-1)


def get_support_mask(support: Tensor) -> Tensor:
    """Return the (C, shots) mask of the rows of `support` that are not padding."""
    return (support != 0).any(dim=2)


def compute_prototypes(support: Tensor) -> Tensor:
    """Return the (C, d) class means of the zero-padded (C, shots, d) `support`."""
    return support.sum(dim=1) / get_support_mask(support).sum(dim=1, keepdim=True).clamp(min=1)

"""Episodic training, optionally with Confusable Learning.

Each step is a small few-shot task, which the baseline solves with its own rule. Confusable Learning
(Li et al., 2020) is reconstructed from that paper's abstract.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from hffsl.config.schema import PretrainParams
from hffsl.models.heads.support import Baseline
from hffsl.training.batches import BatchSampler
from hffsl.training.objectives.base import Objective

ENTRIES_PER_ROW = 16
LOGIT_SCALE = 16
MOMENTUM = 0.5


class ConfusionMatrix:
    """A running class confusion matrix, in which each row keeps only its largest entries.

    An episode has few classes, so its queries are scored against the latest mean of every class.
    """

    def __init__(self, class_count: int, dim: int) -> None:
        self._means = torch.zeros(class_count, dim)
        self.rates = torch.zeros(class_count, min(ENTRIES_PER_ROW, class_count - 1))
        self.negatives = torch.zeros_like(self.rates, dtype=torch.int64)

    def update(self, classes: Tensor, support: Tensor, queries: Tensor) -> None:
        """Update the rows of an episode's `classes`, from (classes, images, d) embeddings."""
        self._means[classes] = normalize(support.mean(dim=1))
        logits = LOGIT_SCALE * normalize(queries, dim=2) @ self._means.T
        rows = (1 - MOMENTUM) * logits.softmax(dim=2).mean(dim=1)
        rows.scatter_add_(1, self.negatives[classes], MOMENTUM * self.rates[classes])
        rows.scatter_(1, classes[:, None], 0)
        self.rates[classes], self.negatives[classes] = rows.topk(self.negatives.shape[1])

    def sample_negatives(self, classes: Tensor) -> Tensor:
        """Sample a class that each of `classes` is confused with, or itself if there is none."""
        rates = self.rates[classes]
        sampled = self.negatives[classes].gather(1, (rates + 1e-30).multinomial(1))[:, 0]
        return sampled.where(rates.any(dim=1), classes)


class EpisodicObjective(Objective):
    """`labels` are the contiguous class indices of all training examples."""

    def __init__(
        self, baseline: Baseline, labels: NDArray[np.int64], params: PretrainParams
    ) -> None:
        super().__init__()
        self.baseline = baseline
        self._shots, self._queries = params.episode.shots, params.episode.queries
        self._indices_by_class = np.argsort(labels, kind="stable")
        self._sizes = np.bincount(labels)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._ways = min(params.batch_size // (self._shots + self._queries), len(self._sizes))
        self.confusion = None
        if params.episode.confusable and self._ways:
            self.confusion = ConfusionMatrix(len(self._sizes), baseline.dim)

    @property
    def scale(self) -> Tensor:
        return self.baseline.scale

    def create_sampler(self) -> BatchSampler:
        """Return a sampler of episodes. An epoch has about as many images as the training set."""
        image_count = self._ways * (self._shots + self._queries)
        step_count = max(1, round(len(self._indices_by_class) / image_count)) if image_count else 0
        return BatchSampler(step_count, lambda: [self._sample_episode()])

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        by_class = features.unflatten(0, (self._ways, -1))
        support, queries = by_class.split([self._shots, self._queries], dim=1)
        logits = self.scale * self.baseline.fit(support)(queries.flatten(0, 1))
        targets = torch.arange(self._ways, device=labels.device).repeat_interleave(self._queries)
        if self.confusion and features.isfinite().all():
            classes = labels.view(self._ways, -1)[:, 0]
            self.confusion.update(*(part.detach().cpu() for part in (classes, support, queries)))
        return {"loss": cross_entropy(logits, targets), "scale": self.scale}

    def get_extra_state(self) -> dict[str, Tensor]:
        return vars(self.confusion) if self.confusion else {}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.get_extra_state().update(state)

    def _sample_episode(self) -> NDArray[np.int64]:
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        image_count, classes = self._shots + self._queries, self._sample_classes()
        # A class with too few images repeats some, with different augmentations.
        offsets = [
            np.resize(generator.choice(size, min(size, image_count), replace=False), image_count)
            for size in self._sizes[classes]
        ]
        return np.ravel(self._indices_by_class[self._starts[classes, None] + np.stack(offsets)])

    def _sample_classes(self) -> list[int]:
        """Sample uniformly; with Confusable Learning, half uniformly and a negative for each."""
        order = torch.randperm(len(self._sizes))[: self._ways]
        if self.confusion:
            targets = order[: self._ways // 2]
            order = torch.cat([targets, self.confusion.sample_negatives(targets), order])
        return list(dict.fromkeys(order.tolist()))[: self._ways]

"""Objectives with trainable class weights: on the unit sphere, or in a linear layer."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding, normalize

from hffsl.config.schema import PretrainParams, TrainingParams
from hffsl.models.device import enable_autocast
from hffsl.training.objectives.base import Objective
from hffsl.training.objectives.losses import REGULARIZERS, compute_am_softmax_loss, compute_gor_loss

# With more classes, a step uses those of its batch and a sample of the others (Partial FC), so
# that its logits and gradients have a fixed size.
MAX_DENSE_CLASSES = 16384
SAMPLED_CLASS_COUNT = 8192


class CosineObjective(Objective):
    """AM-Softmax + lambda * GOR."""

    def __init__(self, weights: Tensor, scale: float, params: TrainingParams) -> None:
        super().__init__()
        self.params = params
        self.directions = nn.Parameter(weights.clone())
        self._is_sampled = len(weights) > MAX_DENSE_CLASSES
        # Learned as a logarithm, so that the scale stays positive.
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    @property
    def weights(self) -> Tensor:
        """The (C, d) L2-normalized class weights."""
        return normalize(self.directions)

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp()

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        embeddings = normalize(features)
        (weights, targets), margin = self._select_classes(labels), self.params.margin
        with enable_autocast(self.dtype, features.device):
            softmax = compute_am_softmax_loss(embeddings, weights, targets, self.scale, margin)
        gor = compute_gor_loss(embeddings, labels)
        loss = softmax + self.params.gor * gor
        return {"loss": loss, "am_softmax": softmax, "gor": gor, "scale": self.scale}

    def get_sparse_parameters(self) -> list[Tensor]:
        return [self.directions] if self._is_sampled else []

    def _select_classes(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights of one step's classes, and the index of each label among them."""
        if not self._is_sampled:
            return self.weights, labels
        sort_keys = torch.rand(len(self.directions), device=labels.device).index_fill_(0, labels, 1)
        # A constant count lets the allocator reuse the previous step's memory.
        count = min(max(SAMPLED_CLASS_COUNT, 2 * len(labels)), len(sort_keys))
        classes = sort_keys.topk(count, sorted=False).indices.sort().values
        weights = normalize(embedding(classes, self.directions, sparse=True))
        return weights, torch.searchsorted(classes, labels)


class LinearObjective(Objective):
    """Cross-entropy of a linear layer on features that are not normalized, + lambda * GOR.

    It has no bias, so an embedding's norm changes no ranking, and the model is served by the same
    dot product with unit embeddings as any other.
    """

    # Otherwise larger weights would cancel the feature regularization at no cost.
    uses_decay = True
    initial_norm: Tensor
    latest_norm: Tensor

    def __init__(self, weights: Tensor, scale: float, params: TrainingParams) -> None:
        super().__init__()
        self.params = params
        self.matrix = nn.Parameter(weights.clone())
        self._initial_scale = scale
        # The features' mean norm in the first batch and in the latest; 0 before the first batch.
        self.register_buffer("initial_norm", torch.tensor(0.0))
        self.register_buffer("latest_norm", torch.tensor(0.0))

    @property
    def weights(self) -> Tensor:
        """The (C, d) class weights, with a mean norm of 1."""
        return self.matrix / _get_mean_norm(self.matrix)

    @property
    def scale(self) -> Tensor:
        """The factor that gives about the same logits from `weights` and unit embeddings."""
        growth = _get_mean_norm(self.matrix) * self.latest_norm / self.initial_norm
        return self._initial_scale * growth.where(self.initial_norm > 0, 1)

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self.latest_norm = _get_mean_norm(features.detach())
        self.initial_norm = self.initial_norm.where(self.initial_norm > 0, self.latest_norm)
        # A constant, which lets `scale` and `head_lr` mean what they do for CosineObjective.
        logits = (self._initial_scale / self.initial_norm * features) @ self.matrix.T
        softmax = cross_entropy(logits, labels)
        gor = compute_gor_loss(normalize(features), labels)
        terms = {"loss": softmax + self.params.gor * gor, "cross_entropy": softmax, "gor": gor}
        if isinstance(self.params, PretrainParams) and self.params.shrink != "none":
            terms["shrink"] = REGULARIZERS[self.params.shrink](features, logits, labels)
            terms["loss"] = terms["loss"] + self.params.shrink_weight * terms["shrink"]
        return terms


def _get_mean_norm(rows: Tensor) -> Tensor:
    return torch.mean(rows.norm(dim=1))


type ClassObjective = CosineObjective | LinearObjective
OBJECTIVES: dict[str, type[ClassObjective]]
OBJECTIVES = {"am-softmax": CosineObjective, "cross-entropy": LinearObjective}

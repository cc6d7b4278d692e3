"""Corrections of class weights and networks: for class imbalance, hubness and overfitting."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from hffsl.models.arrays import normalize_rows
from hffsl.models.calibration import NEIGHBOR_COUNT
from hffsl.models.heads.cosine import CosineHead, compute_norm_scales
from hffsl.models.network import Tensors
from hffsl.training.ranking import score_queries
from hffsl.training.whitening import fit_whitening, sum_by_class

MAX_FIT_CLASSES = 500
BALANCE_GRID = (0, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 8)
SCALE_GRID = (5, 10, 20, 40, 80)
# For a dataset that is too small to fit on.
DEFAULT_BALANCE = 0.3
DEFAULT_WHITENED_BALANCE = 3.0


def fit_balance(copies: Tensor, labels: Tensor, *, whiten: bool) -> float:
    """Return the `balance` of `compute_norm_scales` with the lowest loss in a simulated imbalance.

    `copies` has the (copies, N, D) embeddings of N images, of which one per class is a query. In
    each of two folds, half of the classes are reduced to one support image.
    """
    classes, counts = labels.unique(return_counts=True)
    classes = classes[counts >= 3]
    if len(classes) < 4:
        return DEFAULT_WHITENED_BALANCE if whiten else DEFAULT_BALANCE
    by_class = [copies[:, labels == c] for c in classes[:: len(classes) // MAX_FIT_CLASSES + 1]]
    losses = _compute_fold_losses(by_class, 0, whiten) + _compute_fold_losses(by_class, 1, whiten)
    return float(BALANCE_GRID[int(losses.amin(dim=1).argmin())])


def constrain_class_weights(tuned: Tensor, means: Tensor, image_counts: Tensor) -> Tensor:
    """Return the (C, D) unit `means`, plus a part of their change to the unit `tuned` weights.

    A small class overfits, so it keeps 1 - 1/n of the change for n images. Only the component
    orthogonal to the mean is kept, so that no class scores its own images lower.
    """
    orthogonal = tuned.addcmul(means, torch.linalg.vecdot(tuned, means)[:, None], value=-1)
    return orthogonal.mul_(1 - 1 / image_counts[:, None]).add_(means)


def interpolate_weights(network: nn.Module, initial_state: Tensors, alpha: float) -> None:
    """Set each float tensor to `(1 - alpha) * current + alpha * initial`, to limit overfitting."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(torch.from_numpy(initial_state[name]).to(tensor.device), alpha)


def correct_hubness(head: CosineHead, strength: float) -> CosineHead:
    """Scale down the weights of classes with many similar ones, which attract too many queries."""
    if not strength:
        return head
    directions, labels = normalize_rows(head.weights), torch.arange(head.class_count)
    scores = score_queries(torch.from_numpy(directions), labels, CosineHead(directions))
    density = scores.negative_scores[:, :NEIGHBOR_COUNT].mean(axis=1, keepdims=True)
    return replace(head, weights=head.weights * np.exp(strength * (density.mean() - density)))


def _compute_fold_losses(by_class: list[Tensor], fold: int, whiten: bool) -> Tensor:
    """Return the queries' loss for each pair of BALANCE_GRID and SCALE_GRID."""
    queries = torch.stack([rows[0, 0] for rows in by_class])
    support = [x[:, 1:2] if index % 2 == fold else x[:, 1:] for index, x in enumerate(by_class)]
    counts, targets = torch.tensor([x.shape[1] for x in support]), torch.arange(len(by_class))
    copies = torch.cat(support, dim=1)
    embeddings, labels = copies.flatten(0, 1), targets.repeat_interleave(counts).repeat(len(copies))
    if whiten:
        whitening = fit_whitening(embeddings, labels)
        embeddings, queries = whitening(embeddings), whitening(queries)
    cosines = queries @ normalize(sum_by_class(embeddings, labels, len(by_class))).T
    scales = (compute_norm_scales(counts.float().numpy(), balance) for balance in BALANCE_GRID)
    scores = (cosines * torch.from_numpy(column).T for column in scales)
    return torch.tensor([[cross_entropy(s * x, targets) for s in SCALE_GRID] for x in scores])

"""Loss terms. Each takes the (N,) labels of a batch.

The two terms of HF-FSL take (N, d) unit embeddings. The feature regularizers of Hariharan and
Girshick (2017) take unnormalized (N, d) features and (N, C) logits.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


def compute_am_softmax_loss(
    embeddings: Tensor, weights: Tensor, labels: Tensor, scale: Tensor, margin: float
) -> Tensor:
    """Return the cross-entropy of scale * (cosine - margin at the label), for (C, d) `weights`."""
    # Scaling the embeddings and updating N elements saves two passes over the (N, C) logits.
    logits = ((scale * embeddings) @ weights.T).to(embeddings.dtype)
    logits.scatter_add_(1, labels[:, None], (-scale * margin).expand(len(labels), 1))
    return cross_entropy(logits, labels)


def compute_gor_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the global orthogonal regularization M1^2 + max(0, M2 - 1/d) of negative pairs.

    M1 and M2 are the mean and the mean square of the pairs' dot products. For points spread
    evenly over the sphere they are 0 and 1/d.
    """
    is_negative = labels[:, None] != labels[None, :]
    pair_count = is_negative.sum().clamp(min=1)
    products = (embeddings @ embeddings.T) * is_negative
    first_moment = products.sum() / pair_count
    second_moment = products.square().sum() / pair_count
    return first_moment.square() + torch.relu(second_moment - 1 / embeddings.shape[1])


def compute_sgm(features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the squared gradient magnitude: the mean of |p - y|^2 * |f|^2."""
    squared_residuals = _get_residuals(logits, labels).square().sum(dim=1)
    return (squared_residuals * features.square().sum(dim=1)).mean()


def compute_batch_sgm(features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the squared norm of the batch's gradient, the mean of (p - y) f^T."""
    return (_get_residuals(logits, labels).T @ features / len(labels)).square().sum()


def compute_l2(features: Tensor, _logits: Tensor, _labels: Tensor) -> Tensor:
    """Return the mean of |f|^2."""
    return features.square().sum(dim=1).mean()


def _get_residuals(logits: Tensor, labels: Tensor) -> Tensor:
    minus_one = logits.new_full((len(labels), 1), -1)
    return logits.softmax(dim=1).scatter_add(1, labels[:, None], minus_one)


REGULARIZERS = {"sgm": compute_sgm, "batch-sgm": compute_batch_sgm, "l2": compute_l2}

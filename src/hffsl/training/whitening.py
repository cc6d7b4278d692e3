"""Fits the whitening of embeddings."""

import torch
from torch import Tensor

from hffsl.errors import HffslError
from hffsl.models.transform import Whitening

# Classes of one image have no within-class variance, so the between-class variance contributes.
BETWEEN_CLASS_WEIGHT = 0.1
MAX_WHITENING_DIM = 4096
# Of the isotropic covariance's weight, which is otherwise sqrt(dimensions / embeddings).
MIN_SHRINKAGE, MAX_SHRINKAGE = 0.5, 3.0


def sum_by_class(embeddings: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the (class_count, D) sums of the (N, D) `embeddings` by their (N,) `labels`."""
    return torch.zeros(class_count, embeddings.shape[1]).index_add_(0, labels, embeddings)


def fit_whitening(embeddings: Tensor, labels: Tensor) -> Whitening:
    """Fit to the within-class covariance of (N, D) `embeddings`, shrunk towards isotropic."""
    if embeddings.shape[1] > MAX_WHITENING_DIM:
        raise HffslError(
            f"imprint.whiten supports up to {MAX_WHITENING_DIM:,} dimensions, but the embedding "
            f"has {embeddings.shape[1]:,}: use fewer imprint.views"
        )
    _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    means = sum_by_class(embeddings, labels, len(counts)) / counts[:, None]
    center = means.mean(dim=0)
    within, between = embeddings - means[labels], means - center
    within /= max(1, len(labels) - len(counts)) ** 0.5
    rows = torch.cat([within, between * (BETWEEN_CLASS_WEIGHT / len(counts)) ** 0.5])
    shrinkage = min(max((len(center) / len(labels)) ** 0.5, MIN_SHRINKAGE), MAX_SHRINKAGE)
    # The covariance is now rows.T @ rows, with a mean variance of 1 / shrinkage.
    rows /= rows.square().sum().mul(shrinkage / len(center)).clamp(min=1e-12).sqrt()
    return Whitening(center.numpy(), _compute_shrunk_inverse_root(rows).numpy())


def _compute_shrunk_inverse_root(rows: Tensor) -> Tensor:
    """Return the (D, D) matrix (I + rows.T @ rows)^(-1/2) for (N, D) `rows`."""
    if len(rows) >= rows.shape[1]:
        variances, axes = torch.linalg.eigh(rows.T @ rows)
        return (axes * (variances.clamp(min=0) + 1).rsqrt()) @ axes.T  # type: ignore[no-any-return]
    # The smaller Gram matrix has the same nonzero eigenvalues.
    variances, vectors = torch.linalg.eigh(rows @ rows.T)
    scaled_axes, roots = rows.T @ vectors, (variances.clamp(min=0) + 1).sqrt()
    return torch.eye(rows.shape[1]) - (scaled_axes / (roots * (roots + 1))) @ scaled_axes.T  # type: ignore[no-any-return]

"""Operations on either NumPy arrays or torch tensors, without an import of torch.

Scoring is written once with these. Prediction passes arrays, while training and the ONNX export
pass tensors.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

type FloatArray = NDArray[np.float32]

MIN_NORM = 1e-12
# The exponential of a lower value is a denormal number, which is slow.
MIN_LOGIT = -80
GROUP_SIZE = 32


def convert_like[Array: (FloatArray, Tensor)](values: FloatArray, reference: Array) -> Array:
    """Return `values` as the type of `reference`, without a copy."""
    if isinstance(reference, np.ndarray):
        return values
    import torch

    return torch.from_numpy(values)


def normalize_rows[Array: (FloatArray, Tensor)](values: Array) -> Array:
    """Return `values` with unit L2 norm along the last axis."""
    return values / ((values * values).sum(-1)[..., None] ** 0.5).clip(MIN_NORM)


def compute_softmax[Array: (FloatArray, Tensor)](logits: Array) -> Array:
    """Return the softmax of each row of the (N, C) `logits`."""
    if not isinstance(logits, np.ndarray):
        return logits.softmax(dim=1)
    terms = logits - logits.max(axis=1, keepdims=True)
    np.exp(terms.clip(MIN_LOGIT, out=terms), out=terms)
    terms /= terms.sum(axis=1, keepdims=True)
    return np.asarray(terms)


def find_top_k(values: FloatArray, k: int) -> NDArray[np.int64]:
    """Return the (N, k) columns of the highest of each row of `values`, in descending order."""
    row_count, column_count = values.shape
    if (group_count := column_count // GROUP_SIZE) > 4 * k:
        # The top k are in the k groups with the highest maxima, which are much faster to compute.
        end = GROUP_SIZE * group_count
        maxima = values[:, :end].reshape(row_count, GROUP_SIZE, group_count).max(axis=1)
        members = find_top_k(maxima, k)[:, :, None] + np.arange(0, end, group_count)
        remainder = np.tile(np.arange(end, column_count), (row_count, 1))
        columns = np.hstack([members.reshape(row_count, k * GROUP_SIZE), remainder])
        top = np.argpartition(np.take_along_axis(values, columns, 1), -k)[:, -k:]
        columns = np.take_along_axis(columns, top, 1)
    else:
        columns = np.argpartition(values, -k)[:, -k:]
    order = np.lexsort((columns, -np.take_along_axis(values, columns, 1)))
    return np.take_along_axis(columns, order, 1)

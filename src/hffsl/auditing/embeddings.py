"""The embeddings of a labeled dataset, and the statistics that several checks share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from hffsl.models.arrays import find_top_k
from hffsl.training.whitening import sum_by_class

CHUNK_SIZE = 1024
# More rows are searched in cells, so that the time does not grow with the square of their number.
MAX_EXACT_ROWS = 8192
ROWS_PER_CELL = 256
CELLS_PER_ROW = 4


@dataclass(frozen=True)
class LabeledEmbeddings:
    """They are not whitened, because a whitening that was fitted to a wrong label would hide it."""

    values: Tensor
    """(N, D), centered on the dataset's mean, and L2-normalized."""
    labels: Tensor
    """(N,) class indices, from 0 and without gaps."""

    @cached_property
    def class_sizes(self) -> Tensor:
        return self.labels.bincount()

    @cached_property
    def class_sums(self) -> Tensor:
        return sum_by_class(self.values, self.labels, len(self.class_sizes))

    @cached_property
    def class_directions(self) -> Tensor:
        return normalize(self.class_sums)

    @cached_property
    def own_cosines(self) -> Tensor:
        """(N,): each image's cosine with the mean of the others in its class, or NaN for none."""
        chunks = zip(self.values.split(CHUNK_SIZE), self.labels.split(CHUNK_SIZE), strict=True)
        cosines = [(x * normalize(self.class_sums[labels] - x)).sum(dim=1) for x, labels in chunks]
        return torch.cat(cosines).where(self.class_sizes[self.labels] > 1, torch.nan)


def center_embeddings(values: Tensor) -> Tensor:
    """Subtract the mean of the (N, D) `values` and normalize them, in place."""
    return normalize(values.sub_(values.mean(dim=0)), out=values)


def compute_pair_cosine(sums: Tensor, counts: Tensor) -> Tensor:
    """Return the mean cosine of two of `counts` unit vectors, from their (..., D) `sums`."""
    return (sums.square().sum(dim=-1) - counts) / (counts * (counts - 1))


def find_nearest_pairs(values: Tensor, k: int) -> NDArray[np.int64]:
    """Return (M, 2) ascending row indices: each of the unit `values` with its `k` nearest others.

    Above MAX_EXACT_ROWS, a row is compared only with those near the same random center.
    """
    cells = [(torch.arange(len(values)),) * 2]
    if len(values) > MAX_EXACT_ROWS:
        centers = values[::ROWS_PER_CELL]
        nearest = torch.cat(
            [(x @ centers.T).topk(CELLS_PER_ROW).indices for x in values.split(CHUNK_SIZE)]
        )
        queries = _group_rows(nearest[:, :1], len(centers))
        cells = [*zip(queries, _group_rows(nearest, len(centers)), strict=True)]
    pairs = [np.empty((0, 2), np.int64)]
    for query_rows, key_rows in cells:
        keys, count = values[key_rows], min(k, len(key_rows) - 1)
        for rows in query_rows.split(CHUNK_SIZE) if count > 0 and len(query_rows) else []:
            cosines = values[rows] @ keys.T
            cosines[torch.arange(len(rows)), torch.searchsorted(key_rows, rows)] = -torch.inf
            others = key_rows.numpy()[find_top_k(cosines.numpy(), count)]
            pairs.append(np.stack([rows.numpy().repeat(count), others.ravel()], axis=1))
    codes = np.unique(np.sort(np.concatenate(pairs)) @ [len(values), 1])
    return np.stack(np.divmod(codes, len(values)), axis=1)


def multiply_pairs(values: Tensor, pairs: NDArray[np.int64]) -> Tensor:
    """Return the (M,) dot products of the (M, 2) `pairs` of rows of `values`."""
    chunks = torch.from_numpy(pairs).split(CHUNK_SIZE)
    return torch.cat([(values[x[:, 0]] * values[x[:, 1]]).sum(dim=1) for x in chunks])


def _group_rows(cell_indices: Tensor, cell_count: int) -> tuple[Tensor, ...]:
    """Return the ascending rows of the (N, k) `cell_indices` that list each cell."""
    indices = cell_indices.flatten()
    rows = indices.argsort(stable=True) // cell_indices.shape[1]
    return tuple(rows.split(indices.bincount(minlength=cell_count).tolist()))

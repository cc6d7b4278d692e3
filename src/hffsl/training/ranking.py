"""The ranks of labeled queries under a head. The queries x classes matrix is never materialized."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hffsl.models.arrays import FloatArray, find_top_k
from hffsl.models.heads.base import Head
from hffsl.utils.concurrency import create_thread_pool, map_with_prefetch
from hffsl.utils.progress import create_progress_bar

NEGATIVE_COUNT = 20


class QueryScores(NamedTuple):
    """Each array has a row for each of N queries."""

    class_count: int
    labels: NDArray[np.int64]
    ranks: NDArray[np.int64]
    """The number of other classes that scored at least as high as the true one; 0 is correct."""
    positive_scores: NDArray[np.float32]
    """For the true class."""
    random_scores: NDArray[np.float32]
    """For a random other class."""
    negative_indices: NDArray[np.int64]
    """(N, up to NEGATIVE_COUNT): the other classes with the highest scores, in descending order."""
    negative_scores: NDArray[np.float32]

    def compute_accuracy(self, top: int = 1, mask: NDArray[np.bool_] | None = None) -> float | None:
        """Return the top-`top` accuracy in percent of the queries in `mask`, or None for none."""
        ranks = self.ranks if mask is None else self.ranks[mask]
        return 100 * float((ranks < top).mean()) if len(ranks) else None


def score_queries(embeddings: Tensor, labels: Tensor, head: Head) -> QueryScores:
    """Score the (N, D) `embeddings`, with the (N,) true class indices `labels`, independently."""
    return score_nested_tasks(embeddings, labels, head, [np.arange(head.class_count)])[0]


def score_nested_tasks(
    embeddings: Tensor, labels: Tensor, head: Head, class_sets: Sequence[NDArray[np.int64]]
) -> list[QueryScores]:
    """Like `score_queries`, for several tasks from one matrix product.

    Each of `class_sets` has ascending class indices, and is a subset of the one before. Its task
    has only those classes, which are renumbered, and only their queries.
    """
    tasks = [_Task(classes, labels.numpy(), head.class_count) for classes in class_sets]

    def score_chunk(rows: slice) -> int:
        scores = head.score(embeddings[rows].numpy())
        for task in tasks:
            task.record_scores(rows, scores)
        return len(scores)

    progress_bar = create_progress_bar("score", len(labels), "queries")
    with progress_bar, create_thread_pool() as pool:
        for row_count in map_with_prefetch(pool, score_chunk, head.iterate_chunks(len(labels))):
            progress_bar.update(row_count)
    return [task.get_scores() for task in tasks]


class _Task:
    """Collects the results among `classes`, of `total_count`, for the queries with `labels`."""

    def __init__(
        self, classes: NDArray[np.int64], labels: NDArray[np.int64], total_count: int
    ) -> None:
        self._task_indices = np.full(total_count, -1)
        self._task_indices[classes] = np.arange(len(classes))
        self._class_count, self._labels = len(classes), labels
        self._is_included = self._task_indices[labels] >= 0
        generator, count = torch.Generator().manual_seed(0), int(self._is_included.sum())
        offsets = torch.randint(1, max(2, len(classes)), [count], generator=generator).numpy()
        self._random_labels = labels.copy()
        numbers = self._task_indices[labels[self._is_included]] + offsets
        self._random_labels[self._is_included] = classes[numbers % max(1, len(classes))]
        shape = (len(labels), max(1, min(NEGATIVE_COUNT, len(classes) - 1)))
        self._ranks, self._indices = np.empty(len(labels), np.int64), np.empty(shape, np.int64)
        self._negatives = np.empty(shape, np.float32)
        self._positives, self._randoms = np.empty((2, len(labels)), np.float32)

    def record_scores(self, rows: slice, scores: FloatArray) -> None:
        """Record the queries `rows`. The `scores` of classes outside the task are overwritten."""
        scores[:, np.flatnonzero(self._task_indices < 0)] = -np.inf
        labels, k = self._labels[rows], self._indices.shape[1]
        positive_cells = (np.arange(len(labels)), labels)
        positives = self._positives[rows] = scores[positive_cells]
        self._randoms[rows] = scores[positive_cells[0], self._random_labels[rows]]
        scores[positive_cells] = -np.inf
        indices = self._indices[rows] = find_top_k(scores, k)
        negatives = self._negatives[rows] = np.take_along_axis(scores, indices, 1)
        # Ties and NaNs count as errors.
        ranks = k - (negatives < positives[:, None]).sum(axis=1)
        for row in np.flatnonzero((ranks == k) & self._is_included[rows]):  # Below the top k.
            ranks[row] = scores.shape[1] - np.count_nonzero(scores[row] < positives[row])
        self._ranks[rows] = ranks.clip(max=self._class_count - 1)
        scores[positive_cells] = positives

    def get_scores(self) -> QueryScores:
        self._negatives[self._negatives == -np.inf] = -1  # There is only one class.
        labels, indices = (
            self._task_indices[self._labels],
            self._task_indices[self._indices].clip(0),
        )
        columns: list[NDArray[Any]] = [labels, self._ranks, self._positives, self._randoms]
        columns += [indices, self._negatives]
        return QueryScores(self._class_count, *(column[self._is_included] for column in columns))

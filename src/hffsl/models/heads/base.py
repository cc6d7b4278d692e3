"""The interface of a head."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from hffsl.models.arrays import FloatArray

if TYPE_CHECKING:
    from torch import Tensor

type LabeledBatches = Iterable[tuple[FloatArray, NDArray[np.int64]]]
"""Pairs of (N, D) embeddings and their (N,) class indices."""

CHUNK_ELEMENT_COUNT = 2**22
# With fewer rows, reading the class weights would dominate the time.
MIN_CHUNK_ROWS = 256


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """Scores embeddings against C classes. It is immutable."""

    weights: FloatArray
    """The first axis is the class, and the last is the embedding dimension D."""
    method: str = "am-softmax"
    """The value of `pretrain.method`."""
    expects_unit_embeddings: ClassVar[bool]

    @property
    def class_count(self) -> int:
        return len(self.weights)

    @cached_property
    def compactness(self) -> FloatArray:
        """(C,): how much more alike each class's images are than usual, or 0 if it is not known."""
        return np.zeros(self.class_count, np.float32)

    @abstractmethod
    def score[Array: (FloatArray, Tensor)](self, embeddings: Array) -> Array:
        """Return (N, C) scores on about the scale of cosines, for (N, D) `embeddings`."""

    @abstractmethod
    def add_embeddings(self, batches: LabeledBatches, class_count: int) -> Self:
        """Return a head that is extended to `class_count` classes, and has imprinted `batches`."""

    @abstractmethod
    def select_classes(self, indices: list[int]) -> Self:
        """Return a head with only the classes at `indices`."""

    @abstractmethod
    def get_state(self) -> tuple[dict[str, FloatArray], dict[str, Any]]:
        """Return the entries for classes.safetensors and for model.json."""

    def iterate_chunks(self, row_count: int) -> Iterator[slice]:
        """Yield slices of `row_count` embeddings whose score matrices have a bounded size."""
        step = max(MIN_CHUNK_ROWS, CHUNK_ELEMENT_COUNT // max(1, prod(self.weights.shape[:-1])))
        return (slice(start, start + step) for start in range(0, row_count, step))

"""The interface between a predictor and the runtime that computes its results."""

from concurrent.futures import Executor
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.models.arrays import FloatArray


class Ranking(NamedTuple):
    """The top k classes of N images."""

    class_indices: NDArray[np.int64]
    """(N, k), in descending order of probability."""
    probabilities: FloatArray
    known: NDArray[np.bool_]
    open_set_scores: FloatArray
    embeddings: FloatArray
    """(N, D), which may not be normalized."""


class InferenceBackend(Protocol):
    """Its methods take (N, H, W, channels) pixels from `preprocessing`, and are thread-safe."""

    preprocessing: Preprocessing
    batch_size: int
    embedding_dim: int

    def embed(self, pixels: Pixels) -> FloatArray:
        """Return (N, embedding_dim) L2-normalized embeddings."""

    def predict_proba(self, pixels: Pixels) -> FloatArray:
        """Return (N, C) probabilities."""

    def rank(self, pixels: Pixels, k: int) -> Ranking:
        """Return the top `k` classes of each image."""

    def create_worker_pool(self) -> AbstractContextManager[Executor]:
        """Return the threads that process batches concurrently."""

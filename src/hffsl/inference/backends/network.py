"""Inference with a classifier's network, on either runtime, and with scoring in NumPy."""

from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from hffsl.imaging.augmentations import augment_images
from hffsl.imaging.decode import Pixels
from hffsl.imaging.dihedral import apply_dihedral_transform
from hffsl.inference.backends.base import Ranking
from hffsl.models.arrays import FloatArray, compute_softmax, find_top_k, normalize_rows
from hffsl.models.calibration import NEIGHBOR_COUNT, Calibration
from hffsl.models.heads.base import Head
from hffsl.models.network import Network
from hffsl.models.transform import EmbeddingTransform


@dataclass
class NetworkBackend:
    """An `InferenceBackend` on the parts of a classifier."""

    network: Network
    transform: EmbeddingTransform
    head: Head
    calibration: Calibration

    def __post_init__(self) -> None:
        self.preprocessing, self.batch_size = self.network.preprocessing, self.network.batch_size
        self.embedding_dim = self.network.dim * self.transform.view_count

    def create_worker_pool(self) -> AbstractContextManager[Executor]:
        return self.network.create_worker_pool()

    def embed_queries(self, pixels: Pixels) -> FloatArray:
        """Return the (N, embedding_dim) input of the head. A baseline's is not normalized."""
        views = [apply_dihedral_transform(pixels, t) for t in self.transform.dihedral_transforms]
        features = self.network.embed(np.stack(views, 1).reshape(-1, *pixels.shape[1:]))
        return self.transform(features.reshape(len(pixels), len(views), -1))

    def embed_support(self, pixels: Pixels) -> FloatArray:
        """Return (N, copies, embedding_dim) embeddings. Copy 0 is the image itself."""
        indices = range(1 + self.transform.augmented_copies)
        return np.stack([self.embed_queries(augment_images(pixels, x)) for x in indices], axis=1)

    def embed(self, pixels: Pixels) -> FloatArray:
        return normalize_rows(self.embed_queries(pixels))

    def predict_proba(self, pixels: Pixels) -> FloatArray:
        return compute_softmax(self.calibration.scale * self.head.score(self.embed_queries(pixels)))

    def rank(self, pixels: Pixels, k: int) -> Ranking:
        return self.rank_embeddings(self.embed_queries(pixels), k)

    def rank_embeddings(self, embeddings: FloatArray, k: int) -> Ranking:
        """Like `rank`, for a result of `embed_queries`."""
        chunks = []
        for rows in self.head.iterate_chunks(len(embeddings)):
            scores = self.head.score(embeddings[rows])
            indices = find_top_k(scores, min(max(k, 1 + NEIGHBOR_COUNT), self.head.class_count))
            top_scores, indices = np.take_along_axis(scores, indices, 1), indices[:, :k]
            compactness = self.head.compactness[indices[:, 0]]
            probabilities, *open_set = self.calibration.apply(scores, top_scores, compactness)
            chunks.append((indices, np.take_along_axis(probabilities, indices, 1), *open_set))
        return Ranking._make([*map(np.concatenate, zip(*chunks, strict=True)), embeddings])

"""Network outputs, keyed by the network's digest, the image's digest, the view and the copy."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import batched

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from hffsl.data.cache import ArrayCache
from hffsl.data.split import Dataset, get_class_indices
from hffsl.imaging.augmentations import augment_images
from hffsl.imaging.dihedral import apply_dihedral_transform, compose_with_rotations
from hffsl.models.arrays import FloatArray
from hffsl.models.heads.base import LabeledBatches
from hffsl.models.network import Network
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.batches import RowReader
from hffsl.utils.concurrency import map_with_prefetch
from hffsl.utils.hashing import compute_digest, hash_code
from hffsl.utils.progress import create_progress_bar

CHUNK_SIZE = 4096
# The code from an image file to the network's output.
NETWORK_CODE = (
    "imaging",
    "models/backbones",
    "models/*_network.py",
    "models/device.py",
    "models/fast_paths.py",
)


class EmbeddingCache:
    """Embeds samples of `dataset`, each view once. It is invalid once `network` is modified."""

    def __init__(self, dataset: Dataset, network: Network) -> None:
        self.network, self._dataset = network, dataset
        directory = dataset.cache_directory / "embeddings" / hash_network(network)
        self._cache = ArrayCache(directory, (network.dim,), np.float32)
        self.computed_digests: set[str] = set()
        """The images that were not in the cache."""

    def create_reader(self, samples: pd.DataFrame, transform: EmbeddingTransform) -> RowReader:
        """Return a function from row indices of `samples` to their (N, D) embeddings."""
        [indices], features = self._ensure_cached(samples, transform, 0), self._cache.get_rows()
        return lambda rows: torch.from_numpy(transform(features[indices[rows]]))

    def embed(self, samples: pd.DataFrame, transform: EmbeddingTransform) -> Tensor:
        """Return the (N, D) embeddings of the N `samples`, as queries."""
        embeddings = torch.empty(len(samples), self.network.dim * transform.view_count)
        read = self.create_reader(samples, transform)
        for rows in _split_rows(len(samples)):
            embeddings[rows] = read(rows)
        return embeddings

    def iterate_copies(
        self, samples: pd.DataFrame, transform: EmbeddingTransform
    ) -> Iterator[FloatArray]:
        """Yield (copies, N, D) embeddings for chunks of `samples`. Copy 0 is the image itself."""
        indices = self._ensure_cached(samples, transform, transform.augmented_copies)
        features = self._cache.get_rows()
        for rows in _split_rows(len(samples)):
            yield np.stack([transform(features[copy_indices[rows]]) for copy_indices in indices])

    def iterate_support(
        self, samples: pd.DataFrame, classes: list[str], transform: EmbeddingTransform
    ) -> LabeledBatches:
        """Yield the embeddings to imprint for chunks of `samples`, and their class indices."""
        labels, chunks = get_class_indices(samples, classes), _split_rows(len(samples))
        for rows, copies in zip(chunks, self.iterate_copies(samples, transform), strict=True):
            yield copies.mean(axis=0), labels[rows]

    def sum_by_class(
        self, samples: pd.DataFrame, classes: list[str], transform: EmbeddingTransform
    ) -> Tensor:
        """Return the (C, D) sums of `iterate_support`, in the order of `classes`."""
        sums = torch.zeros(len(classes), self.network.dim * transform.view_count)
        for embeddings, labels in self.iterate_support(samples, classes, transform):
            sums.index_add_(0, torch.from_numpy(labels), torch.from_numpy(embeddings))
        return sums

    def compute_view_means(self, samples: pd.DataFrame, classes: list[str], views: str) -> Tensor:
        """Return (views * C, d) unwhitened unit means: initial weights for synthetic classes."""
        sums = self.sum_by_class(samples, classes, EmbeddingTransform(views))
        return normalize(torch.cat(sums.split(self.network.dim, dim=1)))

    def _ensure_cached(
        self, samples: pd.DataFrame, transform: EmbeddingTransform, copy_count: int
    ) -> NDArray[np.int64]:
        """Return (1 + copy_count, N, views) cache indices. Rotated classes share their views."""
        digests, rotations = samples["digest"].tolist(), samples["turns"].to_numpy()
        views = [compose_with_rotations(rotations, t) for t in transform.dihedral_transforms]

        def get_keys(view: NDArray[np.int64], copy_index: int) -> Iterator[str]:
            return map(f"{{}}{{}}{copy_index}".format, digests, view.tolist())

        self._cache.refresh()
        copies = range(1 + copy_count)
        keys = (key for copy in copies for view in views for key in get_keys(view, copy))
        if missing := {key for key in keys if key not in self._cache}:
            self._compute_missing(sorted(missing))
        indices = [[self._cache.get_indices(get_keys(v, copy)) for v in views] for copy in copies]
        return np.array(indices).transpose(0, 2, 1)

    def _compute_missing(self, keys: list[str]) -> None:
        """Each key is an image digest, a digit for the dihedral transform, and the copy index."""
        images = self._dataset.open_images(self.network.preprocessing)
        pixels, rows = images.locate_images([key[:-2] for key in keys])

        def embed_batch(batch: tuple[int, ...]) -> tuple[list[str], FloatArray]:
            transform, copy_index = map(int, keys[batch[0]][-2:])
            copies = augment_images(pixels[rows[[*batch]]], copy_index)
            features = self.network.embed(apply_dihedral_transform(copies, transform))
            return [keys[index] for index in batch], features

        groups = defaultdict(list)
        for index, key in enumerate(keys):
            groups[key[-2:]].append(index)
        batches = (x for group in groups.values() for x in batched(group, self.network.batch_size))
        progress_bar = create_progress_bar("embed", len(keys), "views")
        with progress_bar, self.network.create_worker_pool() as pool:
            for batch_keys, features in map_with_prefetch(pool, embed_batch, batches):
                self._cache.add_rows(batch_keys, features)
                self.computed_digests.update(key[:-2] for key in batch_keys)
                progress_bar.update(len(batch_keys))


def hash_network(network: Network) -> str:
    """Return a digest of the weights, the settings and the code of `network`, on any runtime."""
    settings = repr((network.architecture, network.preprocessing))
    weights = (tensor.data for _, tensor in sorted(network.get_tensors().items()))
    graph = network.graph.content if network.graph and network.graph.is_quantized else b""
    return compute_digest([settings, hash_code(*NETWORK_CODE), graph, *weights])


def _split_rows(row_count: int) -> list[NDArray[np.int64]]:
    return np.split(np.arange(row_count), range(CHUNK_SIZE, row_count, CHUNK_SIZE))

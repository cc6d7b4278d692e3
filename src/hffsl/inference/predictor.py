"""Batching and decoding around an inference backend. This module does not import torch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice, starmap
from operator import attrgetter

import numpy as np

from hffsl.data.inputs import Images, NamedImage, read_image, read_images
from hffsl.errors import HffslError
from hffsl.imaging.decode import Pixels, UnreadableImageError
from hffsl.inference.backends.base import InferenceBackend, Ranking
from hffsl.inference.results import DEFAULT_TOP, ClassScore, Neighbor, Prediction, Row, to_row
from hffsl.models.arrays import FloatArray
from hffsl.models.reference import Summary
from hffsl.models.support_index import SupportIndex
from hffsl.utils.concurrency import map_with_prefetch, split_into_batches

type DecodedImage = Pixels | UnreadableImageError
type BatchFunction[Result] = Callable[[list[DecodedImage]], list[Result | UnreadableImageError]]
type NamedResults[Result] = list[tuple[str | None, Result | UnreadableImageError]]

# Large files make short batches, so that even a few of them use all cores.
BATCH_BYTES = 2**23
SMALL_FILE_BYTES = 2**11
NO_INDEX_MESSAGE = (
    "this model has no support.safetensors, so it has no neighbors: "
    "train it with this release, or copy its entire directory"
)


class Predictor(ABC):
    """The prediction API.

    An image is a path, bytes, a binary file, a PIL image, or a uint8 array of shape (H, W) or
    (H, W, 3). The `images` of a method are one image or an iterable of them; a path may also name a
    directory or an archive. An unreadable image raises an HffslError.
    """

    classes: list[str]
    support_index: SupportIndex | None
    reference: Summary | None
    """Of the predictions for the held-out images of its evaluation."""

    @property
    @abstractmethod
    def backend(self) -> InferenceBackend: ...

    def predict(
        self, images: Images, top: int = DEFAULT_TOP, neighbors: int = 0
    ) -> list[Prediction]:
        """Return a prediction for each of `images`.

        It lists the `top` most probable classes, and the `neighbors` most similar support images.
        """
        results = self._map_images(self.create_batch_predictor(top, neighbors), images)
        return [replace(result, file=file) if file else result for file, result in results]

    def predict_proba(self, images: Images) -> FloatArray:
        """Return the (N, C) probabilities of N `images`, with columns in the order of `classes`."""
        return self._compute_matrix(self.backend.predict_proba, images, len(self.classes))

    def embed(self, images: Images) -> FloatArray:
        """Return the (N, D) L2-normalized embeddings of N `images`."""
        return self._compute_matrix(self.backend.embed, images, self.backend.embedding_dim)

    def predict_batches(
        self, images: Iterable[object], top: int, neighbors: int = 0
    ) -> Iterator[list[Row]]:
        """Return `to_row` of each single image, in batches. An unreadable one has an `error`."""
        named_images = starmap(read_image, enumerate(images))
        batches = self.map_batches(self.create_batch_predictor(top, neighbors), named_images)
        return ([{"file": file, **to_row(result)} for file, result in batch] for batch in batches)

    def create_batch_predictor(self, top: int, neighbors: int = 0) -> BatchFunction[Prediction]:
        """Return a function from a decoded batch to its predictions, as in `predict`."""
        if top < 1:
            raise HffslError(f"top is {top}, but should be 1 or more")
        if not self.classes:
            raise HffslError("this model has no classes")
        if neighbors < 0:
            raise HffslError(f"neighbors is {neighbors}, but should be 0 or more")
        if neighbors and self.support_index is None:
            raise HffslError(NO_INDEX_MESSAGE)
        rank = partial(self.backend.rank, k=min(top, len(self.classes)))
        return partial(apply_to_readable, lambda x: self._create_predictions(rank(x), neighbors))

    def _create_predictions(self, ranking: Ranking, neighbor_count: int) -> Iterator[Prediction]:
        columns = [column.tolist() for column in ranking[:-1]]
        columns.append(self._find_neighbors(ranking.embeddings, neighbor_count))
        for indices, probabilities, known, open_set_score, neighbors in zip(*columns, strict=True):
            top = [*map(ClassScore, [self.classes[index] for index in indices], probabilities)]
            yield Prediction(*top[0], known, top, open_set_score, None, neighbors)

    def _find_neighbors(self, embeddings: FloatArray, count: int) -> list[list[Neighbor]]:
        if not (count and (index := self.support_index)):
            return [[] for _ in embeddings]
        return [
            [
                Neighbor(index.files[row], self.classes[index.labels[row]], similarity)
                for row, similarity in zip(rows, similarities.tolist(), strict=True)
            ]
            for rows, similarities in zip(*index.search(embeddings, count), strict=True)
        ]

    def _compute_matrix(
        self, compute: Callable[[Pixels], FloatArray], images: Images, column_count: int
    ) -> FloatArray:
        rows = [row for _, row in self._compute_rows(compute, images)]
        return np.array(rows, np.float32).reshape(len(rows), column_count)

    def _compute_rows(
        self, compute: Callable[[Pixels], FloatArray], images: Images
    ) -> Iterator[tuple[str | None, FloatArray]]:
        return self._map_images(partial(apply_to_readable, compute), images)

    def _map_images[Result](
        self, compute: BatchFunction[Result], images: Images
    ) -> Iterator[tuple[str | None, Result]]:
        for file, result in chain.from_iterable(self.map_batches(compute, read_images(images))):
            if isinstance(result, UnreadableImageError):
                raise result
            yield file, result

    def map_batches[Result](
        self, compute: BatchFunction[Result], images: Iterable[NamedImage]
    ) -> Iterator[NamedResults[Result]]:
        """Yield the file and the result of `compute` for each of `images`, in batches.

        A worker decodes and computes a batch, so the two phases overlap between workers.
        """
        backend, decoder_lock, get_size = self.backend, threading.Lock(), attrgetter("byte_count")

        def decode(item: NamedImage) -> DecodedImage:
            if isinstance(item.image, UnreadableImageError):
                return item.image
            return backend.preprocessing.try_decode(item.image, item.name)

        def process(batch: list[NamedImage]) -> NamedResults[Result]:
            # Small files are decoded mostly in Python, where threads contend for the GIL.
            is_small = all(item.byte_count < SMALL_FILE_BYTES for item in batch)
            with decoder_lock if is_small else nullcontext():
                decoded = [*map(decode, batch)]
            return [*zip([item.file for item in batch], compute(decoded), strict=True)]

        batches = split_into_batches(images, backend.batch_size, get_size, BATCH_BYTES)
        first_batches = list(islice(batches, 2))
        if len(first_batches) < 2:
            yield from map(process, first_batches)
        else:
            with backend.create_worker_pool() as pool:
                yield from map_with_prefetch(pool, process, chain(first_batches, batches))


def apply_to_readable[Result](
    compute: Callable[[Pixels], Iterable[Result]], batch: list[DecodedImage]
) -> list[Result | UnreadableImageError]:
    """Replace each image of `batch` with its result of `compute`, and keep the errors."""
    readable = [item for item in batch if isinstance(item, np.ndarray)]
    results = iter(compute(np.stack(readable)) if readable else [])
    return [next(results) if isinstance(item, np.ndarray) else item for item in batch]

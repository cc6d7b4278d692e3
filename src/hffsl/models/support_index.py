"""The embeddings of a model's support images, which explain its predictions."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from hffsl.errors import wrap_errors
from hffsl.models.arrays import FloatArray, find_top_k, normalize_rows
from hffsl.models.transaction import SUPPORT_FILES, SUPPORT_INDEX

MANIFEST_KEY = "support_images"
# Bounds the size of the similarity matrix of one search.
MAX_SEARCH_ELEMENTS = 2**24


@dataclass(frozen=True, eq=False)
class SupportIndex:
    """A row for each of N support images. It is immutable, and has no pixels."""

    codes: NDArray[np.int8]
    """(N, D): the direction of each embedding, in a quarter of the size of float32."""
    labels: NDArray[np.int64]
    """(N,) class indices."""
    encoded_files: bytes | None
    """A JSON list of N file names or nulls, which only a search needs to parse."""

    @classmethod
    def create(
        cls, chunks: Iterable[FloatArray], labels: NDArray[np.int64], files: Sequence[str | None]
    ) -> Self:
        """Return the index of N images, whose (N, D) embeddings are split into `chunks` of rows."""
        return cls(
            np.ascontiguousarray(np.concatenate([*map(_quantize_rows, chunks)])),
            labels,
            _encode_files(files),
        )

    @classmethod
    def load(cls, directory: Path, manifest: dict[str, Any]) -> Self | None:
        """Return the index of the model in `directory`, or None if it has none."""
        if MANIFEST_KEY not in manifest or not (directory / SUPPORT_INDEX).exists():
            return None
        tensors, file = load_file(directory / SUPPORT_INDEX), directory / SUPPORT_FILES
        index = cls(
            tensors["codes"], tensors["labels"], file.read_bytes() if file.exists() else None
        )
        is_valid = len(index.codes) == len(index.labels) == manifest[MANIFEST_KEY]
        if not is_valid or index.labels.max(initial=-1) >= len(manifest["classes"]):
            raise ValueError(f"{SUPPORT_INDEX} belongs to another model")
        return index

    @cached_property
    def files(self) -> list[str | None]:
        with wrap_errors(f"the model's {SUPPORT_FILES} is corrupt", ValueError, TypeError):
            names = (
                json.loads(self.encoded_files) if self.encoded_files else [None] * len(self.codes)
            )
            return [name for name, _ in zip(names, self.labels, strict=True)]

    @cached_property
    def embeddings(self) -> FloatArray:
        """(N, D), L2-normalized."""
        values = self.codes.astype(np.float32)
        values /= np.sqrt(np.einsum("ij,ij->i", values, values)).clip(1)[:, None]
        return values

    def serialize(self) -> dict[str, bytes]:
        """Return the content of its files, by name."""
        files = {SUPPORT_INDEX: save({"codes": self.codes, "labels": self.labels})}
        return files | ({SUPPORT_FILES: self.encoded_files} if self.encoded_files else {})

    def search(self, queries: FloatArray, k: int) -> tuple[NDArray[np.int64], FloatArray]:
        """Return the rows and the cosines of the `k` nearest images of the (M, D) `queries`.

        Both are (M, k), in descending order of the cosine. `k` is limited to N.
        """
        step, chunks = max(1, MAX_SEARCH_ELEMENTS // len(self.codes)), []
        for start in range(0, len(queries), step):
            cosines = normalize_rows(queries[start : start + step]) @ self.embeddings.T
            rows = find_top_k(cosines, min(k, len(self.codes)))
            chunks.append((rows, np.take_along_axis(cosines, rows, 1).clip(max=1)))
        rows, cosines = map(np.concatenate, zip(*chunks, strict=True))
        return rows, cosines

    def extend(self, other: "SupportIndex") -> Self:
        """Return an index that also has the rows of `other`."""
        codes, labels = np.vstack([self.codes, other.codes]), np.hstack([self.labels, other.labels])
        return type(self)(codes, labels, _encode_files(self.files + other.files))

    def select_classes(self, indices: list[int]) -> Self:
        """Return the index of the classes at the ascending `indices`, which are renumbered."""
        rows = np.flatnonzero(np.isin(self.labels, indices))
        files = _encode_files([self.files[row] for row in rows])
        return type(self)(self.codes[rows], np.searchsorted(indices, self.labels[rows]), files)

    def remove_file_names(self) -> Self:
        """Return an index whose `files` are all None."""
        return replace(self, encoded_files=None)


def _quantize_rows(values: FloatArray) -> NDArray[np.int8]:
    scales = 127 / np.abs(values).max(axis=1, keepdims=True).clip(np.finfo(np.float32).eps)
    return np.asarray((values * scales).round().astype(np.int8))


def _encode_files(files: Sequence[str | None]) -> bytes:
    return json.dumps(list(files)).encode()

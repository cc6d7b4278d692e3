"""Memory-mapped arrays keyed by content. They are outside DVC, and always safe to delete."""

import os
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

KEY_BYTES = 40
# For the pretrained network, the candidate, the champion and the champion before it.
RETAINED_CACHE_COUNT = 4
MIN_IDLE_SECONDS = 600


class ArrayCache:
    """Rows of one `shape` and `dtype`, in an append-only file in `directory`.

    A row is committed when its key is written, so a killed writer leaves no partial row.
    """

    def __init__(self, directory: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.shape, self.dtype = directory, shape, np.dtype(dtype)
        self._row_bytes = self.dtype.itemsize * int(np.prod(shape))
        self._keys_file, self._rows_file = directory / "keys", directory / "rows"
        self._indices: dict[str, int] = {}
        self._count = 0
        self._keys_file.touch()
        self._rows_file.touch()
        self.refresh()
        evict_stale_caches(directory.parent)

    def __contains__(self, key: str) -> bool:
        return key in self._indices

    def add_rows(self, keys: Sequence[str], rows: NDArray[Any]) -> None:
        """Append the (N, *shape) `rows` under the N `keys`."""
        with FileLock(self.directory / "lock"):
            self.refresh()
            _write_at(self._rows_file, self._count * self._row_bytes, rows.astype(self.dtype))
            _write_at(self._keys_file, self._count * KEY_BYTES, np.array(keys, f"S{KEY_BYTES}"))
            self.refresh()

    def get_indices(self, keys: Iterable[str]) -> NDArray[np.int64]:
        """Return the index in `get_rows()` of each key."""
        return np.fromiter(map(self._indices.__getitem__, keys), np.int64)

    def get_rows(self) -> NDArray[Any]:
        """Return all rows as a read-only, memory-mapped array."""
        shape = (self._count, *self.shape)
        if not self._count:
            return np.empty(shape, self.dtype)
        return np.asarray(np.memmap(self._rows_file, self.dtype, "r", shape=shape))

    def refresh(self) -> None:
        """Index the rows that other processes have added."""
        key_count = self._keys_file.stat().st_size // KEY_BYTES
        count = min(key_count, self._rows_file.stat().st_size // self._row_bytes)
        offset = self._count * KEY_BYTES
        keys = np.fromfile(self._keys_file, f"S{KEY_BYTES}", count - self._count, offset=offset)
        self._indices.update(zip(keys.astype(str).tolist(), range(self._count, count), strict=True))
        self._count = count
        os.utime(self.directory)


def _write_at(file: Path, offset: int, values: NDArray[Any]) -> None:
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.truncate()
        stream.write(values.tobytes())


def evict_stale_caches(parent: Path) -> None:
    """Delete the least recently used subdirectories of `parent`: each training adds one."""
    directories = sorted(filter(Path.is_dir, parent.iterdir()), key=os.path.getmtime)
    for directory in directories[:-RETAINED_CACHE_COUNT]:
        # A recently used cache may belong to an experiment that is still running.
        if time.time() - directory.stat().st_mtime > MIN_IDLE_SECONDS:
            shutil.rmtree(directory, ignore_errors=True)

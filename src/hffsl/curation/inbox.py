"""Images from production that wait for a person. They are outside data/, so none is trained on."""

import io
import json
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from PIL import Image, UnidentifiedImageError

from hffsl.errors import HffslError
from hffsl.imaging.decode import SUFFIXES
from hffsl.utils.files import create_ignored_directory, write_atomic
from hffsl.utils.hashing import compute_digest, get_file_signature

MAX_ITEM_COUNT = 10_000
# Captured images leave the rest of the space to feedback.
CAPTURE_FRACTION = 0.8
USAGE_CACHE_SECONDS = 2
METADATA_SUFFIX = ".json"
# A prediction with a lower score is uncertain.
MIN_CERTAIN_SCORE = 0.9


class InboxFullError(HffslError):
    """The inbox is at its limit."""


class InboxItem(NamedTuple):
    digest: str
    file: Path
    label: str | None
    """From feedback, or None for a captured image."""
    received_at: float

    @property
    def metadata_file(self) -> Path:
        """Only feedback has one."""
        return self.file.with_suffix(METADATA_SUFFIX)


class Inbox:
    """DIGEST.SUFFIX for each image in `directory`, and DIGEST.json for its label.

    Each file is written atomically, so a kill leaves complete items.
    """

    def __init__(self, directory: Path, max_bytes: int = 10**9) -> None:
        self.directory, self._max_bytes = directory, max_bytes
        self._byte_count = self._item_count = 0
        self._measured_at = -math.inf

    def get_lock(self) -> FileLock:
        """Return the lock that excludes other writers."""
        create_ignored_directory(self.directory)
        return FileLock(self.directory / ".lock")

    def add_images(self, contents: list[bytes], label: str | None) -> list[str]:
        """Store all readable images `contents`, or raise InboxFullError. Return their digests.

        An image that is already there gets the new `label`, unless that is None.
        """
        digests = [compute_digest([content]) for content in contents]
        files = {
            self.directory / (x + detect_suffix(y)): y
            for x, y in zip(digests, contents, strict=True)
        }
        with self.get_lock():
            new_files = {file: content for file, content in files.items() if not file.exists()}
            self._reserve_space([*map(len, new_files.values())], 1 if label else CAPTURE_FRACTION)
            for file in files:
                if label:  # First, so that the image never appears without it.
                    write_atomic(file.with_suffix(METADATA_SUFFIX), json.dumps({"label": label}))
                if file in new_files:
                    write_atomic(file, new_files[file])
        return digests

    def list_items(self) -> list[InboxItem]:
        """Return the items, newest first."""
        items, entries = [], self.list_entries()
        labeled = {Path(x.name).stem for x in entries if x.name.endswith(METADATA_SUFFIX)}
        for entry in entries:
            if (file := Path(entry)).suffix != METADATA_SUFFIX:
                with suppress(FileNotFoundError):  # A person has just decided on it.
                    item = InboxItem(file.stem, file, None, entry.stat().st_mtime)
                    if item.digest in labeled:
                        item = item._replace(
                            label=json.loads(item.metadata_file.read_bytes())["label"]
                        )
                    items.append(item)
        return sorted(items, key=lambda item: (-item.received_at, item.digest))

    def find_file(self, digest: str) -> Path | None:
        """Return the image that has `digest`, if there is one."""
        files = (self.directory / f"{digest}{suffix}" for suffix in SUFFIXES)
        return next(filter(Path.is_file, files), None) if digest.isalnum() else None

    def measure_usage(self) -> tuple[int, int]:
        """Return the number of images and their bytes. Others' changes show within seconds."""
        if time.monotonic() - self._measured_at > USAGE_CACHE_SECONDS:
            sizes = [
                get_file_signature(x.path).size
                for x in self.list_entries()
                if not x.name.endswith(METADATA_SUFFIX)
            ]
            self._item_count, self._byte_count = len(sizes), sum(sizes)
            self._measured_at = time.monotonic()
        return self._item_count, self._byte_count

    def _reserve_space(self, sizes: list[int], fraction: float) -> None:
        item_count, byte_count = self.measure_usage()
        item_count, byte_count = item_count + len(sizes), byte_count + sum(sizes)
        if sizes and (
            item_count > fraction * MAX_ITEM_COUNT or byte_count > fraction * self._max_bytes
        ):
            limit = f"{MAX_ITEM_COUNT:,} images or {self._max_bytes / 10**6:,g} MB"
            raise InboxFullError(f"the inbox is limited to {limit}: empty it in `hffsl review`")
        self._item_count, self._byte_count = item_count, byte_count

    def list_entries(self) -> list[os.DirEntry[str]]:
        """Return the files of the items."""
        if not self.directory.is_dir():
            return []
        return [entry for entry in os.scandir(self.directory) if not entry.name.startswith(".")]


def is_doubtful(score: float, known: bool) -> bool:
    """Return whether a person should see the image that has a prediction with these fields."""
    return not known or score < MIN_CERTAIN_SCORE


def detect_suffix(content: bytes) -> str:
    """Return the file suffix for the readable image `content`."""
    with (
        suppress(UnidentifiedImageError, Image.DecompressionBombError),
        Image.open(io.BytesIO(content)) as image,
    ):
        suffix = f".{str(image.format).lower()}"
        return suffix if suffix in SUFFIXES and suffix != ".jpeg" else ".jpg"
    return ".tif"  # Only some TIFF files need another decoder than Pillow.

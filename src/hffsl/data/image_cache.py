"""Decoded images, keyed by the digest of their file content."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hffsl.data.cache import ArrayCache
from hffsl.data.discovery import ImageFile, Source, decode_file, read_source
from hffsl.data.entries import Entry, create_entry
from hffsl.errors import HffslError
from hffsl.imaging.decode import Pixels, Preprocessing, UnreadableImageError
from hffsl.imaging.dihedral import apply_dihedral_transform
from hffsl.utils.concurrency import map_in_threads, split_into_batches
from hffsl.utils.hashing import compute_digest, get_file_signature, hash_code
from hffsl.utils.progress import create_progress_bar

type SourceFinder = Callable[[], Iterable[Source]]
type Signatures = dict[str, list[int | str | None]]
BATCH_FILE_COUNT = 512
SCAN_FILE = "scan.json"
# The code that turns a source into entries.
SCAN_MODULES = ("archives", "discovery", "entries", "file_types", "npz", "wordnet")
SCAN_CODE = [f"data/{name}.py" for name in SCAN_MODULES]


class ImageCache:
    """Decodes each image once. `find_sources` lists the files for `scan_sources`."""

    def __init__(
        self, cache_directory: Path, preprocessing: Preprocessing, find_sources: SourceFinder = list
    ) -> None:
        self._preprocessing, self._find_sources = preprocessing, find_sources
        directory = _get_directory(cache_directory, preprocessing)
        self._cache = ArrayCache(directory, preprocessing.shape, np.uint8)
        self.decoded_count = 0

    def scan_sources(self) -> list[Entry]:
        """Return the entries of all sources. Only files with a new signature are read."""
        sources = list(self._find_sources())
        signatures = _get_signatures(sources)
        entries = {
            name: stored
            for name, stored in _read_last_scan(self._cache.directory, signatures).items()
            if all(self._is_reusable(entry, name) for entry in stored)
        }
        changed = [source for source in sources if source.name not in entries]
        entries |= {source.name: [] for source in changed}
        byte_count = sum(get_file_signature(source.path).size for source in changed)
        named_files = ((source.name, file) for source in changed for file in read_source(source))
        for name, entry in self._add_named_files(named_files, byte_count):
            entries[name].append(entry)
        records = {name: (signatures[name], rows) for name, rows in entries.items()}
        (self._cache.directory / SCAN_FILE).write_text(json.dumps({hash_code(*SCAN_CODE): records}))
        return [entry for source in sources for entry in entries[source.name]]

    def add_files(self, files: Iterable[ImageFile], byte_count: int | None = None) -> list[Entry]:
        """Decode those of `files` that are not cached, and return an entry for each file."""
        named_files = (("", file) for file in files)
        return [entry for _, entry in self._add_named_files(named_files, byte_count)]

    def locate_images(self, digests: Sequence[str]) -> tuple[Pixels, NDArray[np.int64]]:
        """Return a memory-mapped (M, H, W, channels) array, and each digest's index in it."""
        if not all(digest in self._cache for digest in digests):
            self.scan_sources()  # DVC skips the validate stage even if the cache is missing.
        try:
            return self._cache.get_rows(), self._cache.get_indices(digests)
        except KeyError as error:
            raise HffslError("data/ has changed since it was split: run `dvc repro`") from error

    def get_thumbnails(self, samples: pd.DataFrame) -> list[Pixels]:
        """Return the rotated (H, W, channels) image of each sample, in the last resize mode."""
        pixels, indices = self.locate_images(samples["digest"].tolist())
        pixels = pixels[..., -self._preprocessing.channels :]
        pairs = zip(indices, samples["turns"], strict=True)
        return [apply_dihedral_transform(pixels[[index]], rotation)[0] for index, rotation in pairs]

    def _is_reusable(self, entry: Entry, source_name: str) -> bool:
        if entry.error:  # A file's read error may be transient; a member's decode error is not.
            return entry.file != source_name
        return not self._needs_decoding(entry)

    def _needs_decoding(self, entry: Entry) -> bool:
        is_image = entry.annotation_text is None and not entry.ignored
        return is_image and entry.digest not in self._cache

    def _add_named_files(
        self, files: Iterable[tuple[str, ImageFile]], byte_count: int | None
    ) -> list[tuple[str, Entry]]:
        """`byte_count` is the expected total size, which a compressed archive may exceed."""
        results: list[tuple[str, Entry]] = []
        with create_progress_bar("read", byte_count, "bytes") as bar:
            for batch in split_into_batches(files, BATCH_FILE_COUNT, lambda f: len(f[1].content)):
                names, batch_files = zip(*batch, strict=True)
                results += zip(names, self._add_batch(batch_files), strict=True)
                bar.update(sum(len(file.content) for file in batch_files))
        return results

    def _add_batch(self, files: Sequence[ImageFile]) -> list[Entry]:
        entries = [create_entry(file) for file in files]
        new_indices = np.flatnonzero([*map(self._needs_decoding, entries)]).tolist()
        results = map_in_threads(lambda i: decode_file(self._preprocessing, files[i]), new_indices)
        pixels = {}
        for index, result in zip(new_indices, results, strict=True):
            if type(result) is UnreadableImageError:
                entries[index] = entries[index]._replace(error=result.cause)
            elif isinstance(result, HffslError):  # An oversized image or a corrupt archive.
                raise result
            else:
                pixels[entries[index].digest] = result
        if pixels:
            self._cache.add_rows(list(pixels), np.stack(list(pixels.values())))
        self.decoded_count += len(pixels)
        return entries


def list_entries(
    cache_directory: Path, preprocessing: Preprocessing, sources: list[Source]
) -> Iterator[Entry]:
    """Like `ImageCache.scan_sources`, but decode and write nothing. New files are only hashed."""
    directory = _get_directory(cache_directory, preprocessing)
    entries = _read_last_scan(directory, _get_signatures(sources))
    for source in sources:
        yield from entries.get(source.name) or map(create_entry, read_source(source))


def _get_directory(cache_directory: Path, preprocessing: Preprocessing) -> Path:
    return cache_directory / "pixels" / compute_digest([repr(preprocessing), hash_code("imaging")])


def _get_signatures(sources: list[Source]) -> Signatures:
    return {x.name: [*get_file_signature(x.path), x.zip_encoding] for x in sources}


def _read_last_scan(directory: Path, signatures: Signatures) -> dict[str, list[Entry]]:
    """Return the stored entries of each source whose signature is unchanged."""
    try:
        records = json.loads((directory / SCAN_FILE).read_bytes())[hash_code(*SCAN_CODE)]
    except (FileNotFoundError, ValueError, KeyError):
        return {}
    return {
        name: [Entry(*row) for row in rows]
        for name, (signature, rows) in records.items()
        if signature == signatures.get(name)
    }

"""A labeled dataset that a Python call or a command names: a path, or a mapping of classes."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from hffsl.data.annotations.resolve import Layout, resolve_layout
from hffsl.data.archives import escape_file_name
from hffsl.data.discovery import ImageFile, Source, find_linked_sources, read_source
from hffsl.data.entries import Entry
from hffsl.data.inputs import Images, normalize_class_name, read_images
from hffsl.errors import HffslError

type DatasetInput = str | os.PathLike[str] | Mapping[str, Images]


class PathReader:
    """Reads the directory or archive `path` in place, any number of times.

    `alias` replaces the directory in the paths that users see.
    """

    def __init__(
        self, path: str | os.PathLike[str], zip_encoding: str | None, alias: Path | None = None
    ) -> None:
        self.path = path = Path(path).expanduser()
        if not path.exists():
            raise HffslError(f"{path} does not exist")
        directory = path if path.is_dir() else path.parent
        self._directory, self.display_name = alias or directory, escape_file_name(str(path))
        # As in a workspace, where it is data/, each name starts with the root directory's.
        root = escape_file_name(directory.resolve().name or "data")
        archive = Source(str(path), f"{root}/{escape_file_name(path.name)}", ())
        sources = find_linked_sources(path, root) if path.is_dir() else [archive]
        self._sources = [source._replace(zip_encoding=zip_encoding) for source in sources]

    def read_files(self, *, names_only: bool = False) -> Iterator[ImageFile]:
        """Yield all files. See `read_source` for `names_only`."""
        for source in self._sources:
            yield from read_source(source, names_only=names_only)

    def select_files(self, names: Collection[str]) -> Iterator[ImageFile]:
        """Yield the files with the `names`. Sources that have none of them are not opened."""
        ends = ((name, i) for name in names for i, x in enumerate(f"{name}/") if x == "/")
        prefixes = {name[:end] for name, end in ends}
        for source in self._sources:
            if source.name in prefixes:
                yield from (file for file in read_source(source) if file.name in names)

    def resolve_layout(self, entries: list[Entry], *, keeps_all_tests: bool = False) -> Layout:
        """Return the images among `entries`, with their labels. See `resolve_layout`."""
        return resolve_layout(entries, keeps_all_tests=keeps_all_tests)

    def get_path(self, name: str) -> str:
        """Return the file `name` as a path that starts with the caller's."""
        return escape_file_name(str(self._directory / name.partition("/")[2]))


class MappingReader:
    """Like `PathReader`, for the images of each of `classes`, which may be iterators."""

    def __init__(self, classes: Mapping[str, Images]) -> None:
        self._classes, self._files = classes, list[ImageFile]()

    def read_files(self, *, names_only: bool = False) -> Iterator[ImageFile]:
        """Yield all files, once. With `names_only` they are kept for `select_files`."""
        for name, images in self._classes.items():
            label, image = normalize_class_name(name), None
            for image in read_images(images):
                yield (file := image.to_file(label))
                self._files += [file] if names_only else []
            if image is None:
                raise HffslError(f"class {label!r} has no images")

    def select_files(self, names: Collection[str]) -> Iterator[ImageFile]:
        return (file for file in self._files if file.name in names)

    def resolve_layout(self, entries: list[Entry], **_options: bool) -> Layout:
        """A mapping gives each label, even one that looks like a directory, as "train/steam"."""
        return Layout(entries, [], Counter())

    def get_path(self, name: str) -> str:
        return name


type Reader = PathReader | MappingReader


def open_reader(source: DatasetInput, zip_encoding: str | None = None) -> Reader:
    """Return the reader for `source`."""
    if isinstance(source, Mapping):
        return MappingReader(source)
    if not isinstance(source, str | os.PathLike):
        expected = 'a directory, an archive or a mapping such as {"name": images}'
        raise HffslError(f"the dataset should be {expected}, not {type(source).__name__}")
    return PathReader(source, zip_encoding)

"""Datasets that are copied from a user's directory or archive."""

import shutil
from pathlib import Path

from hffsl.data.annotations.fungi import is_fungi_annotation
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.archives import get_archive_stem
from hffsl.data.discovery import find_sources, read_source
from hffsl.data.entries import Entry, create_entry
from hffsl.data.file_types import is_system_name
from hffsl.errors import HffslError


def copy_dataset(source: Path, destination: Path) -> None:
    """Copy the archive `source`, or the contents of the directory `source`, into `destination`."""
    if source.is_dir():
        if destination.resolve().is_relative_to(source.resolve()):
            raise HffslError(f"cannot copy {source} into itself: it contains the destination")
        # Permissions are not copied, so the copy of a read-only source is writable.
        for path in sorted(source.iterdir()):
            if path.name in (".git", ".dvc") or (path.is_dir() and is_system_name(path.name)):
                continue
            if path.is_symlink() and source.resolve().is_relative_to(path.resolve()):
                continue  # A link to a parent directory would recurse without end.
            if path.is_dir():
                (destination / path.name).mkdir()
                copy_dataset(path, destination / path.name)
            else:
                shutil.copyfile(path, destination / path.name)
    elif get_archive_stem(source) is not None:
        shutil.copyfile(source, destination / source.name)
    else:
        raise HffslError(f"{source} is neither a directory nor a zip or tar archive")


def list_copied_entries(source: Path, destination: Path) -> list[Entry]:
    """Return the entries in `destination`, with their paths in `source`, without reading images."""
    return list_entries_by_name(destination, str(source if source.is_dir() else source.parent))


def list_entries_by_name(directory: Path, name: str) -> list[Entry]:
    """Return the entries in `directory`, with paths that start with `name`, and no digests."""
    entries = []
    for source in find_sources(directory, name):
        for file in read_source(source, names_only=True):
            if file.error:
                raise file.error
            entries.append(create_entry(file))
    return entries


def copy_fungi(source: Path, destination: Path) -> None:
    """Copy FGVCx Fungi 2018 from `source`, a directory or archive, to `destination`.

    Its images are from the Danish Svampe Atlas, for non-commercial research and teaching.
    """
    hint = "specify a directory that contains both the annotations and the images"
    if source.suffix == ".json":
        raise HffslError(f"{source} is an annotation file; {hint}")
    copy_dataset(source, destination)
    entries = list_copied_entries(source, destination)
    if not any(map(is_fungi_annotation, entries)):
        raise HffslError(f"{source} has no train.json or val.json with Fungi's categories; {hint}")
    resolve_layout(entries)  # Raises on invalid annotations, before the workspace is created.

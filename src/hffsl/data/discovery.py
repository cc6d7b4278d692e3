"""Finds the images and annotation files in a directory or an archive."""

import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hffsl.data import archives
from hffsl.data.archives import MAX_FILE_BYTES, Member, escape_file_name, get_archive_stem
from hffsl.data.file_types import (
    PUBLISHED_ANNOTATIONS,
    ROLES,
    clean_name,
    find_split_word,
    is_annotation_file,
    is_named_as_labels,
    is_system_name,
)
from hffsl.data.npz import BATCH_NAME, PICKLED_BATCH_MESSAGE, is_pickled, read_batch
from hffsl.data.wordnet import is_wnid
from hffsl.errors import HffslError
from hffsl.imaging import decode

# These formats contain images, so they are reported as errors instead of ignored.
UNSUPPORTED_SUFFIXES = (".7z", ".rar", ".pbm", ".pgm", ".ppm", ".jp2", ".jxl", ".svg", ".tga")
COPY_SUFFIX_PATTERN = r"(?i:[ _.-]*\(\d+\)|[ _.-]+(copy|main|master|v?\d).*)?"
DOWNLOAD_NUMBER = re.compile(r"(?<=\S) ?\(\d\)$")
# Decodes any name, for a caller that needs no class names.
FALLBACK_ZIP_ENCODING = "cp437"

type Directories = tuple[str, ...]
type IgnoreFilter = Callable[[os.DirEntry[str]], bool]


class Source(NamedTuple):
    """An unopened file on disk, of any type. See `ImageFile` for `name` and `directories`."""

    path: str
    name: str
    directories: Directories
    error: HffslError | None = None
    zip_encoding: str | None = None
    """The encoding of any names in a ZIP archive that are not UTF-8."""


@dataclass(frozen=True)
class ImageFile:
    """The encoded `content` of an image or annotation file, or the `error` from reading it."""

    name: str
    """The path, starting with the name of the root. An archive counts as a directory."""
    directories: Directories
    """The directories between the root and the file, as if archives were extracted."""
    content: bytes = b""
    error: HffslError | None = None
    ignored: str = ""
    """The cause, if the file is not part of the dataset."""
    archive_stem: str = ""
    """The name of its archive, if neither that nor any directory in it is in `directories`."""
    split: str = ""
    """The split that the name of its archive suggests."""


def walk_images(path: Path, name: str) -> Iterator[ImageFile]:
    """Yield each image in `path`, in a deterministic order. An unreadable one has `error` set.

    Args:
        path: A directory, an archive or an image.
        name: The name of `path` in `ImageFile.name` and in error messages.
    """
    name = escape_file_name(name)
    is_explicit = not path.is_dir()
    for source in [Source(str(path), name, ())] if is_explicit else find_linked_sources(path, name):
        lenient_source = source._replace(zip_encoding=FALLBACK_ZIP_ENCODING)
        for file in read_source(lenient_source, is_explicit=is_explicit):
            if file.name == name or not (file.ignored or is_annotation_file(file.name)):
                yield file


def find_sources(
    directory: Path, name: str, is_ignored: IgnoreFilter | None = None, parents: Directories = ()
) -> Iterator[Source]:
    """Yield the files below `directory`, sorted by name, and each system directory as one file.

    Args:
        directory: The directory to scan. A symlink to a directory yields a source with an error.
        name: The name of `directory` in `Source.name`.
        is_ignored: Returns True for a file or directory to skip.
        parents: The prefix of each `Source.directories`.
    """
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        yield Source(str(directory), name, parents, HffslError(f"{name}: {error.strerror}"))
        return
    for entry in entries:
        if is_ignored and is_ignored(entry):
            continue
        base_name = escape_file_name(entry.name)
        child_name = f"{name.rstrip('/')}/{base_name}"
        if is_system_name(entry.name):
            yield Source(entry.path, child_name, parents)
        elif entry.is_dir() and entry.is_symlink():
            cause = "a symlink to a directory, which DVC cannot version; copy the directory instead"
            yield Source(entry.path, child_name, parents, HffslError(f"{child_name}: {cause}"))
        elif entry.is_dir():
            yield from find_sources(Path(entry), child_name, is_ignored, (*parents, base_name))
        elif entry.is_file() or entry.is_symlink():
            yield Source(entry.path, child_name, parents)


def find_linked_sources(
    directory: Path, name: str, visited: tuple[Path, ...] = ()
) -> Iterator[Source]:
    """Like `find_sources`, but follow each symlink to a directory, unless it forms a cycle.

    Args:
        directory: The directory to scan.
        name: The name of `directory` in `Source.name`.
        visited: The resolved parents of the symlinks that were followed to reach `directory`.
    """
    for source in find_sources(directory, name):
        link = Path(source.path)
        if not (source.error and link != directory and link.is_symlink()):
            yield source
            continue
        link_parents = (*visited, link.parent.resolve())
        if not any(parent.is_relative_to(link.resolve()) for parent in link_parents):
            prefix = (*source.directories, escape_file_name(link.name))
            for child in find_linked_sources(link, source.name, link_parents):
                yield child._replace(directories=prefix + child.directories)


def read_source(
    source: Source, *, is_explicit: bool = False, names_only: bool = False
) -> Iterator[ImageFile]:
    """Yield the files in `source`. An unreadable one has `error` set, and a non-image `ignored`.

    Args:
        source: The file to read.
        is_explicit: The user named this file, so it is yielded even if it is not an image.
        names_only: Leave `content` empty, except for annotation files.
    """
    path, name, directories = Path(source.path), source.name, source.directories
    try:
        if source.error:
            raise source.error
        if is_system_name(path.name) and not is_explicit:
            yield ImageFile(name, directories, ignored="hidden or system file")
        elif (stem := get_archive_stem(path)) is not None:
            yield from _read_archive(source, escape_file_name(stem), names_only)
        else:
            member = Member(PurePosixPath(name), path.stat().st_size, lambda: path.open("rb"))
            yield from _read_member(member, name, directories, names_only, is_explicit)
    except HffslError as error:
        yield ImageFile(name, directories, error=error)
    except OSError as error:
        read_error = decode.UnreadableImageError(name, str(error.strerror))
        yield ImageFile(name, directories, error=read_error)


def parse_role_and_label(directories: Directories) -> tuple[str, str]:
    """Return the role (by default "novel") and the class label that `directories` specify."""
    role, directories = "novel", tuple(filter(None, map(clean_name, directories)))
    if directories and directories[0].lower() in ROLES:
        role, directories = directories[0].lower(), directories[1:]
    return role, "/".join(directories)


def decode_file(preprocessing: decode.Preprocessing, file: ImageFile) -> decode.Pixels | HffslError:
    """Return the pixels of `file` after `preprocessing`, or its read or decode error."""
    return file.error or preprocessing.try_decode(file.content, file.name)


def _read_archive(source: Source, stem: str, names_only: bool) -> Iterator[ImageFile]:
    with archives.open_archive(Path(source.path), source.name, source.zip_encoding) as members:
        members = [member for member in members if not any(map(is_system_name, member.path.parts))]
        root = _find_root_directory(members, stem)
        stem = clean_name(root or DOWNLOAD_NUMBER.sub("", stem))
        stem_is_label = is_wnid(stem) and stem not in source.directories  # ImageNet's train/n*.tar
        is_at_top, split = (
            "/".join(source.directories).lower() in ("", *ROLES),
            find_split_word(stem),
        )
        for member in members:
            name, parents = f"{source.name}/{member.path}", member.path.parts[bool(root) : -1]
            directories, archive_stem = (*source.directories, *parents), ""
            # base.zip specifies the role, and Apple.zip without directories specifies the label.
            if not source.directories and stem.lower() in ROLES:
                directories = (stem, *parents)
            elif not parents and (is_at_top or stem_is_label):
                directories = (*directories, stem)
            elif not parents:
                archive_stem = stem
            member_split = "" if stem in directories else split
            for file in _read_member(member, name, directories, names_only):
                yield replace(file, archive_stem=archive_stem, split=member_split)


def _find_root_directory(members: list[Member], stem: str) -> str | None:
    """Return the directory that has all `members`, if the archive is named after it.

    The name may have an addition, as in "photos (1).zip" or "photos-2024.zip".
    """
    roots = {member.path.parts[0] if len(member.path.parts) > 1 else "" for member in members}
    if len(roots) != 1 or not (root := roots.pop()):
        return None
    pattern = re.escape(clean_name(root)) + COPY_SUFFIX_PATTERN
    return root if re.fullmatch(pattern, clean_name(stem)) else None


def _is_unsupported(path: PurePosixPath) -> bool:
    return path.suffix.lower() in UNSUPPORTED_SUFFIXES or get_archive_stem(path) is not None


def _is_dataset_file(member: Member) -> bool:
    path = member.path
    if path.suffix.lower() in decode.SUFFIXES or _is_unsupported(path):
        return True
    if BATCH_NAME.fullmatch(path.name) or is_pickled(member):
        return True
    if is_annotation_file(path.name) and is_named_as_labels(path.name):
        return True
    if member.size > MAX_FILE_BYTES:
        return False
    with member.open() as file:
        if path.suffix.lower() == ".json" and path.name.lower() not in PUBLISHED_ANNOTATIONS:
            return b"[" in file.read(64).partition(b"{")[0]  # Not the sidecar file of one image.
        # An image may have a nonstandard suffix.
        return is_annotation_file(path.name) or decode.count_pixels(file) > 0


def _read_member(
    member: Member, name: str, directories: Directories, names_only: bool, is_explicit: bool = False
) -> Iterator[ImageFile]:
    """An ImageNet64 batch counts as an archive with a class directory for each integer label."""
    if is_pickled(member):
        raise HffslError(f"{name}: {PICKLED_BATCH_MESSAGE}")
    try:
        if not (is_explicit or _is_dataset_file(member)):
            yield ImageFile(name, directories, ignored="not an image")
        elif BATCH_NAME.fullmatch(member.path.name):
            role, _ = parse_role_and_label(directories)
            for index, (label, content) in enumerate(read_batch(member, name, names_only)):
                yield ImageFile(f"{name}/{index}", (role, str(label)), content)
        elif names_only and not is_annotation_file(name):
            yield ImageFile(name, directories)
        else:
            yield ImageFile(name, directories, _read_content(member, name))
    except decode.UnreadableImageError as error:
        yield ImageFile(name, directories, error=error)


def _read_content(member: Member, name: str) -> bytes:
    if member.size > MAX_FILE_BYTES:
        raise decode.OversizedImageError(name, "over the limit of 1 GiB")
    with member.open() as file:
        content = file.read()
    if _is_unsupported(member.path) and not decode.count_pixels(io.BytesIO(content)):
        raise decode.UnreadableImageError(name, "unsupported format, or a nested archive")
    return content

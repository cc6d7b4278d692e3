"""Read zip and tar archives without extraction. A corrupt or unsafe archive is rejected."""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, NamedTuple, cast

from hffsl.data.file_types import is_named_as_labels, is_system_name
from hffsl.errors import HffslError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_FILE_BYTES = 2**30
MAX_COMPRESSION_RATIO = 200
MAX_BUFFERED_BYTES = 2**27
ZIP_UTF8_FLAG = 0x800
ENCODING_HINT = (
    "set validate.zip_encoding in params.yaml to their encoding, such as cp932 (Japanese), gbk "
    "(Chinese), cp949 (Korean), cp866 (Russian) or cp850 (Western European)"
)
READ_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)


class Member(NamedTuple):
    """A file in an archive, or on disk, with its uncompressed `size` in bytes."""

    path: PurePosixPath
    size: int
    open: Callable[[], IO[bytes]]


def get_archive_stem(path: PurePath) -> str | None:
    """Return the name of `path` without its archive suffix, or None if it has no such suffix."""
    suffix = next(filter(path.name.lower().endswith, ARCHIVE_SUFFIXES), None)
    return path.name[: -len(suffix)] if suffix else None


def escape_file_name(name: str) -> str:
    """Return `name` with its non-UTF-8 bytes backslash-escaped, so that it can be serialized."""
    return os.fsencode(name).decode(errors="backslashreplace")


@contextmanager
def open_archive(path: Path, name: str, zip_encoding: str | None = None) -> Iterator[list[Member]]:
    """Yield the files of the archive at `path`, in stored order. Error messages quote `name`.

    `zip_encoding` decodes the names in a ZIP archive that are not UTF-8.
    """
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = _list_zip_members(archive, name, zip_encoding)
                yield _validate_members(members, name, path.stat().st_size)
        else:
            with tarfile.open(path) as tar:
                yield _validate_members(_list_tar_members(tar, name), name, path.stat().st_size)
    except READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or "corrupt or truncated archive"
        raise HffslError(f"{name}: {cause}") from error
    except RuntimeError as error:
        raise HffslError(f"{name}: encrypted, or unsupported compression method") from error


def _list_zip_members(
    archive: zipfile.ZipFile, name: str, encoding: str | None
) -> Iterator[Member]:
    files = [info for info in archive.infolist() if not info.is_dir()]
    # An extra field may give the Unicode name, which zipfile then uses.
    raw_names = {
        info: info.filename.encode("cp437")
        for info in files
        if not (info.flag_bits & ZIP_UTF8_FLAG or info.filename.isascii())
        and info.filename == info.orig_filename
    }
    try:
        names = {info: raw.decode() for info, raw in raw_names.items()}  # macOS sets no UTF-8 flag.
    except UnicodeDecodeError:
        # The names of the images matter only to a label file.
        has_labels = any(is_named_as_labels(x) or x.endswith(".csv") for x in archive.namelist())
        directories = (raw.replace(b"\\", b"/").rpartition(b"/")[0] for raw in raw_names.values())
        if not encoding and (has_labels or not all(map(bytes.isascii, directories))):
            raise HffslError(f"{name}: its file names are not UTF-8; {ENCODING_HINT}") from None
        try:
            names = {info: raw.decode(encoding or "cp437") for info, raw in raw_names.items()}
        except UnicodeDecodeError:
            raise HffslError(
                f"{name}: its file names are not {encoding}; {ENCODING_HINT}"
            ) from None
    for info in files:
        if not (path := names.get(info, info.filename).replace("\\", "/")).endswith("/"):
            yield Member(PurePosixPath(path), info.file_size, partial(archive.open, info))


def _list_tar_members(tar: tarfile.TarFile, name: str) -> Iterator[Member]:
    # A backward seek decompresses the tar from its start, so each member is read once and buffered.
    # Only a member over MAX_BUFFERED_BYTES is streamed.
    @lru_cache(maxsize=1)
    def read_member(info: tarfile.TarInfo) -> bytes:
        return cast("IO[bytes]", tar.extractfile(info)).read()

    def open_member(info: tarfile.TarInfo) -> IO[bytes]:
        if info.size > MAX_BUFFERED_BYTES:
            return cast("IO[bytes]", tar.extractfile(info))
        return io.BytesIO(read_member(info))

    # A hard link has no content or size of its own, and is stored after its target.
    files: dict[PurePosixPath, tarfile.TarInfo] = {}
    for info in tar:
        if (
            info.issym()
            and not PurePosixPath(info.name).suffix
            and not any(map(is_system_name, PurePosixPath(info.name).parts))
        ):
            link = escape_file_name(info.name)
            raise HffslError(f"{name}: {link!r} is a symlink; archive its target instead")
        if not (info.isfile() or info.islnk()):
            continue
        path = PurePosixPath(escape_file_name(info.name))
        target = files.get(PurePosixPath(escape_file_name(info.linkname))) if info.islnk() else info
        if target is None:
            raise HffslError(f"{name}: the target of hard link {str(path)!r} is missing")
        files[path] = target
        yield Member(path, target.size, partial(open_member, target))

    # tarfile treats a corrupt header as the end of the archive. A valid archive ends in zero
    # padding, and reading the padding also makes the decompressor verify its checksum.
    stream = cast("IO[bytes]", tar.fileobj)
    stream.seek(tar.offset)
    padding = stream.read(2**24)
    if len(padding) < tarfile.BLOCKSIZE or padding.strip(b"\0"):
        raise EOFError


def _validate_members(members: Iterator[Member], name: str, archive_bytes: int) -> list[Member]:
    """Return `members` as a list. Raise on a path traversal or a decompression bomb."""
    valid_members, total_bytes = [], 0
    for member in members:
        if member.path.is_absolute() or ".." in member.path.parts:
            raise HffslError(f"{name}: {str(member.path)!r} would extract outside its directory")
        total_bytes += member.size
        if total_bytes > max(MAX_FILE_BYTES, MAX_COMPRESSION_RATIO * archive_bytes):
            raise HffslError(f"{name}: extracts to over {MAX_COMPRESSION_RATIO} times its size")
        valid_members.append(member)
    return valid_members

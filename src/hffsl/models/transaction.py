"""Atomic replacement of the files of a model directory, which may also hold other files.

A writer fills STAGING, renames it to PENDING, and commits by unlinking the old manifest. It then
links the pending files into the directory, the manifest last. So a directory with a manifest is
consistent, and one without is represented by PENDING, which is complete and immutable. Readers
take no lock and write nothing. The next writer completes an interrupted transaction.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hffsl.errors import HffslError

MANIFEST = "model.json"
GRAPH = "model.onnx"
NETWORK_GRAPH = "network.onnx"
SUPPORT_INDEX = "support.safetensors"
SUPPORT_FILES = "support_files.json"
STAGING = ".hffsl-staging"
PENDING = ".hffsl-pending"


@contextmanager
def replace_model_files(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose files atomically replace the model in `directory` on exit.

    The files must include the manifest. If the block raises, the old model stays.
    """
    directory.mkdir(parents=True, exist_ok=True)
    staging = directory / STAGING
    with _lock_directory(directory):
        _complete_transaction(directory)
        try:
            staging.mkdir()
            yield staging
            _sync_paths(*staging.rglob("*"), staging)
            staging.rename(directory / PENDING)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _sync_paths(directory)
        (directory / MANIFEST).unlink(missing_ok=True)
        _complete_transaction(directory)


def resolve_model_directory(directory: Path) -> Path:
    """Return the directory that holds the committed files of the model in `directory`."""
    is_pending = not (directory / MANIFEST).is_file() and (directory / PENDING).is_dir()
    return directory / PENDING if is_pending else directory


def is_model_directory(directory: Path) -> bool:
    """Return whether `directory` has a committed model."""
    # A running writer may remove either path between two checks, so both are checked repeatedly.
    manifests = (directory / MANIFEST, directory / PENDING / MANIFEST)
    return any(manifest.is_file() for manifest in manifests * 3)


def read_consistently[Result](directory: Path, read: Callable[[Path], Result]) -> Result:
    """Return `read(resolved_directory)`, repeating the call if a writer committed during it."""
    while is_model_directory(directory):
        source = resolve_model_directory(directory)
        try:
            # While the manifest is open, no later manifest can reuse its inode number.
            manifest = (source / MANIFEST).open("rb")
        except FileNotFoundError:
            continue
        with manifest:
            try:
                result = read(source)
            except Exception:
                if _is_current(directory, source, manifest.fileno()):
                    raise
            else:
                if _is_current(directory, source, manifest.fileno()):
                    return result
    raise HffslError(f"{directory} is not a model directory: it has no {MANIFEST}")


def link_or_copy(source: Path, target: Path) -> None:
    """Atomically replace `target` with a hard link to `source`, or with a copy if that fails."""
    temporary_path = target.with_name(f".{target.name}.part")
    temporary_path.unlink(missing_ok=True)
    try:
        temporary_path.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, temporary_path)
        _sync_paths(temporary_path)
    temporary_path.replace(target)
    temporary_path.unlink(missing_ok=True)  # rename() keeps both names of one inode.


def _is_current(directory: Path, source: Path, manifest_fd: int) -> bool:
    try:
        is_same_file = os.path.samestat(os.fstat(manifest_fd), (source / MANIFEST).stat())
    except FileNotFoundError:
        return False
    return is_same_file and resolve_model_directory(directory) == source


def _complete_transaction(directory: Path) -> None:
    """Install the pending files if they are committed, and delete all temporary files."""
    pending, staging = directory / PENDING, directory / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    if resolve_model_directory(directory) == pending:
        _sync_paths(directory)
        for name in (
            GRAPH,
            NETWORK_GRAPH,
            SUPPORT_INDEX,
            SUPPORT_FILES,
        ):  # The new model may not have them.
            (directory / name).unlink(missing_ok=True)
        paths = [path.relative_to(pending) for path in pending.rglob("*") if path.is_file()]
        paths.remove(Path(MANIFEST))
        # Bundled code is installed before the top-level files that import it.
        for path in sorted(paths, key=lambda path: (-len(path.parts), path)):
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(pending / path, directory / path)
        _sync_paths(*{directory / parent for path in paths for parent in path.parents})
        link_or_copy(pending / MANIFEST, directory / MANIFEST)
        _sync_paths(directory)
    if pending.exists():
        pending.rename(staging)
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other writers, on file systems that support it. A killed process unlocks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            directory_fd = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, directory_fd)
            with suppress(OSError):
                fcntl.flock(directory_fd, fcntl.LOCK_EX)
        yield


def _sync_paths(*paths: Path) -> None:
    """Flush files and directories to storage, so that a power failure keeps the order of steps."""
    if sys.platform == "win32":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if path.is_file():  # Some file systems cannot flush a directory.
                raise
        finally:
            os.close(descriptor)

"""Change detection for data/ from file metadata, without opening any file."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from hffsl.utils.files import write_atomic
from hffsl.utils.hashing import compute_digest, get_file_signature
from hffsl.workspace.paths import Workspace


class DataSnapshot(NamedTuple):
    """The digest of all file signatures in data/, and the Unix time of the last change."""

    digest: str
    file_count: int
    changed_at: float


def take_data_snapshot(workspace: Workspace) -> DataSnapshot:
    """Return a snapshot of the data/ of `workspace`.

    It includes hidden files, because rsync and browsers write to one and rename it when complete.
    """
    signatures, file_count, changed_ns = [], 0, 0
    for directory, _, names in sorted(os.walk(workspace.data)):
        file_count += len(names)
        for name in ("", *sorted(names)):
            signature = get_file_signature(f"{directory}/{name}")
            signatures.append(os.fsencode(f"{directory}/{name} {signature}\n"))
            changed_ns = max(changed_ns, signature.changed_ns)
    return DataSnapshot(compute_digest(signatures), file_count, changed_ns / 1e9)


def mark_data_complete(workspace: Workspace) -> None:
    """Record that hffsl has finished writing data/, so that no run waits for it to settle."""
    write_atomic(workspace.complete_data_marker, take_data_snapshot(workspace).digest)


def wait_until_data_stable(
    workspace: Workspace, seconds: float, log: Callable[[str], None]
) -> DataSnapshot:
    """Return a snapshot once data/ is unmodified for `seconds`, or since `mark_data_complete`."""
    snapshot, marker = take_data_snapshot(workspace), workspace.complete_data_marker
    if marker.exists() and marker.read_text() == snapshot.digest:
        return snapshot
    while (age := time.time() - snapshot.changed_at) < seconds:
        log(f"Waiting until data/ is unmodified for {seconds:g} s ({snapshot.file_count:,} files)")
        # A file server's clock may be ahead of the local one, so the sleep is capped at `seconds`.
        time.sleep(seconds - max(0, age))
        previous_snapshot, snapshot = snapshot, take_data_snapshot(workspace)
        if snapshot == previous_snapshot:
            break
    return snapshot

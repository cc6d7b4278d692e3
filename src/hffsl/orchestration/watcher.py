"""Detects changes in data/ by polling, which also works on network file systems."""

import time

from hffsl.workspace.data_snapshot import take_data_snapshot
from hffsl.workspace.paths import Workspace

# A large data/ is polled less often, so that watching takes at most this fraction of a core.
MAX_CPU_FRACTION = 0.05


class DataWatcher:
    """Tracks whether the data/ of `workspace` has changed since it was last acknowledged."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._next_poll = workspace, 0.0
        self._digest = self._acknowledged_digest = take_data_snapshot(workspace).digest

    def poll_changes(self) -> bool:
        """Return whether there is a change to acknowledge. It may be called at any rate."""
        if (start := time.monotonic()) >= self._next_poll:
            self._digest = take_data_snapshot(self._workspace).digest
            self._next_poll = start + (time.monotonic() - start) / MAX_CPU_FRACTION
        return self._digest != self._acknowledged_digest

    def acknowledge_changes(self) -> None:
        """Record that a run will see the data of the last poll."""
        self._acknowledged_digest = self._digest

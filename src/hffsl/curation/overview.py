"""The state of a workspace that the review app shows. It is read in the background."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from hffsl.auditing.findings import Finding
from hffsl.curation.catalog import Catalog
from hffsl.curation.champion import Champion, SortedInbox
from hffsl.curation.editor import Editor
from hffsl.curation.findings import OpenFinding, read_findings, select_open_findings
from hffsl.errors import HffslError, mask_secrets
from hffsl.tracking.status import get_status_rows
from hffsl.tracking.summary import RegistryStatus, VersionInfo, read_registry_status, read_versions
from hffsl.utils.files import read_entries
from hffsl.utils.hashing import get_file_signature

# A large workspace is checked less often, so that checking takes at most this fraction of a core.
MAX_CPU_FRACTION = 0.2
FAST_CHECK_SECONDS = 0.05
MAX_WAIT_SECONDS = 0.15


class Task:
    """Calls `function` in a thread when it is requested, one call at a time."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._thread, self._next_time = threading.Thread(), 0.0
        self.error = ""
        """Of the last call."""
        self.is_fast = False

    def request(self) -> threading.Thread | None:
        """Start a call, unless one is running or is too recent, and return any new thread."""
        with self._lock:
            if self._thread.is_alive() or time.monotonic() < self._next_time:
                return None
            self._thread = threading.Thread(target=self.run, daemon=True)
            self._thread.start()
            return self._thread

    def run(self) -> None:
        start = time.thread_time()
        try:
            self._function()
            self.error = ""
        except (HffslError, OSError) as error:
            self.error = mask_secrets(str(error))
        seconds = time.thread_time() - start
        self.is_fast = seconds < FAST_CHECK_SECONDS
        self._next_time = (
            0 if self.is_fast else time.monotonic() + min(seconds / MAX_CPU_FRACTION, 5)
        )


class Overview:
    """Its attributes are the latest values that have been read. No request waits long for one."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.workspace = editor, editor.workspace
        self.status_rows: dict[str, str] | None = None
        """Those of `hffsl status`."""
        self.is_registry_read = False
        """Whether the first attempt has ended, even with an error."""
        self.registry: RegistryStatus | None = None
        self.versions: list[VersionInfo] = []
        self.champion: Champion | None = None
        self.inbox: SortedInbox | None = None
        self._findings: list[Finding] = []
        self._cached: dict[str, tuple[object, Any]] = {}
        self._registry_lock = threading.Lock()
        self._tasks = [*map(Task, (self._read_catalog, self.read_registry, self._read_inbox))]

    @property
    def catalog(self) -> Catalog | None:
        return self.editor.catalog

    @property
    def errors(self) -> list[str]:
        return [*dict.fromkeys(task.error for task in self._tasks if task.error)]

    def refresh(self) -> None:
        """Start reading what may have changed, and wait briefly for the parts that are fast."""
        threads = [(task.is_fast, task.request()) for task in self._tasks]
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        for is_fast, thread in threads:
            if is_fast and thread:
                thread.join(max(0, deadline - time.monotonic()))

    def get_open_findings(self, catalog: Catalog | None) -> list[OpenFinding]:
        """Return the findings of the last run that await a decision in `catalog`."""
        if catalog is None:
            return []
        file, findings = self.workspace.dismissals, self._findings
        key = (catalog.data_digest, id(findings), get_file_signature(file))
        try:
            return self._compute(
                "open", key, lambda: select_open_findings(findings, catalog, read_entries(file))
            )
        except HffslError:  # `errors` has it.
            return []

    def get_inbox(self) -> SortedInbox | None:
        """Return `inbox` without the items that have been decided on since it was sorted."""
        if (inbox := self.inbox) is None:
            return None
        names = {entry.name for entry in self.editor.inbox.list_entries()}
        feedback, others, *groups = (
            [item for item in items if item.file.name in names]
            for items in (inbox.feedback, inbox.others, *inbox.groups)
        )
        return SortedInbox([*filter(None, groups)], feedback, others)

    def read_registry(self) -> None:
        """Update the attributes that come from the registry."""
        with self._registry_lock:
            try:
                self._update_from_registry()
            finally:
                self.is_registry_read = True

    def _update_from_registry(self) -> None:
        self.registry = registry = read_registry_status(self.workspace)
        self.versions = read_versions(self.workspace) if registry else []
        if not (registry and registry.champion):
            self.champion = None
        elif not self.champion or self.champion.number != registry.champion.number:
            self.champion = Champion.load(self.workspace, registry.champion.number)
        key = (
            registry,
            self.catalog and self.catalog.data_digest,
            get_file_signature(self.workspace.data_pointer),
        )
        self.status_rows = self._compute("status", key, lambda: get_status_rows(self.workspace))

    def _read_catalog(self) -> None:
        self.editor.scan()
        read_entries(self.workspace.dismissals)
        file = self.workspace.findings
        with suppress(FileNotFoundError):  # DVC deletes it while the evaluate stage runs.
            self._findings = self._compute(
                "findings", get_file_signature(file), partial(read_findings, file)
            )

    def _read_inbox(self) -> None:
        if not self.is_registry_read:
            return
        champion = self.champion

        def sort_inbox() -> SortedInbox:
            items = self.editor.inbox.list_items()
            if champion:
                return champion.sort_inbox(items)
            return SortedInbox([], [x for x in items if x.label], [x for x in items if not x.label])

        key = (champion and champion.number, get_file_signature(self.workspace.inbox))
        self.inbox = self._compute("inbox", key, sort_inbox)

    def _compute[Value](self, name: str, key: object, compute: Callable[[], Value]) -> Value:
        """Return the last value of `name` if that had `key`, and otherwise compute it."""
        if (entry := self._cached.get(name)) is None or entry[0] != key:
            entry = self._cached[name] = key, compute()
        return cast("Value", entry[1])

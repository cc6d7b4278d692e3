"""Actions on a workspace's files, which survive a kill and can be undone.

An action only moves files and edits entries of JSON files: nothing is deleted or overwritten. Its
plan is written before its first step, and each step is idempotent, so the next holder of the lock
completes an interrupted action.
"""

import errno
import filecmp
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from hffsl.errors import HffslError
from hffsl.utils.files import create_ignored_directory, read_entries, write_atomic
from hffsl.workspace.paths import TRASH_DIRECTORY, Workspace

PLAN_FILE = "action.json"
# It has the plan of the action in progress.
PENDING_FILE = ".pending.json"


class Move(NamedTuple):
    """The paths are relative to the workspace."""

    source: str
    destination: str


class Edit(NamedTuple):
    """A change to `key` of the JSON object in `file`. None stands for no entry."""

    file: str
    key: str
    before: Any
    after: Any


def _create_id() -> str:
    """IDs sort by time."""
    return f"{time.time_ns() // 1000}-{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Action:
    """The field names are stored."""

    description: str = ""
    moves: list[Move] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    id: str = field(default_factory=_create_id)
    is_undone: bool = False

    @property
    def time(self) -> float:
        return int(self.id.partition("-")[0]) / 10**6

    def get_trash_path(self, path: str) -> str:
        """Return where this action keeps the file `path` when it removes it."""
        return f"{TRASH_DIRECTORY}/{self.id}/{path}"

    def list_steps(self) -> tuple[list[Move], list[Edit]]:
        """Return the steps that lead to the state that `is_undone` says."""
        if not self.is_undone:
            return self.moves, self.edits
        moves = [Move(destination, source) for source, destination in reversed(self.moves)]
        return moves, [Edit(file, key, after, before) for file, key, before, after in self.edits]


class Journal:
    """The actions of `workspace`, each in a directory of its trash."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._pending_file = workspace, workspace.trash / PENDING_FILE

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other actions, of any process, after completing any interrupted one."""
        with self._workspace.get_lock("curation"):
            if self._pending_file.exists():
                self._complete_action(_read_action(self._pending_file))
            yield

    def apply(self, action: Action) -> None:
        """Execute `action`, or raise and change nothing. The caller holds the lock."""
        self._check_steps(action)
        create_ignored_directory(self._workspace.trash)
        write_atomic(self._pending_file, json.dumps(asdict(action)))
        try:
            self._complete_action(action)
        except OSError as error:  # Such as a read-only directory.
            inverse = replace(action, is_undone=not action.is_undone)
            write_atomic(self._pending_file, json.dumps(asdict(inverse)))
            self._complete_action(inverse)
            raise HffslError(f"{error.filename}: {error.strerror}; nothing was changed") from error

    def undo(self, action_id: str) -> Action:
        """Revert the action `action_id`, unless a later change conflicts. Hold the lock."""
        if action_id not in self.list_ids():
            raise HffslError(f"there is no action {action_id!r}")
        if (action := self.read_action(action_id)).is_undone:
            raise HffslError("this action is undone already")
        self.apply(action := replace(action, is_undone=True))
        return action

    def list_ids(self) -> list[str]:
        """Return the ID of each action, newest first."""
        files = self._workspace.trash.glob(f"*/{PLAN_FILE}")
        return sorted((file.parent.name for file in files), reverse=True)

    def read_action(self, action_id: str) -> Action:
        """Return the action with `action_id`, which must be one of `list_ids`."""
        return _read_action(self._workspace.trash / action_id / PLAN_FILE)

    def _check_steps(self, action: Action) -> None:
        root, (moves, edits) = self._workspace.root, action.list_steps()
        hint = "; undo the later change first" if action.is_undone else ""
        for source, destination in moves:
            if not (root / source).is_file():
                raise HffslError(f"{source} is no longer there{hint}")
            if os.path.lexists(root / destination):
                raise HffslError(f"{destination} exists{hint}")
        contents = {file: read_entries(root / file) for file in {edit.file for edit in edits}}
        for file, key, before, _ in edits:
            if contents[file].get(key) != before:
                raise HffslError(f"the entry for {key} in {file} has changed{hint}")

    def _complete_action(self, action: Action) -> None:
        root, (moves, edits) = self._workspace.root, action.list_steps()
        for source, destination in moves:
            _move_file(root / source, root / destination)
        for name, file_edits in groupby(sorted(edits, key=lambda x: x.file), lambda x: x.file):
            entries = read_entries(root / name)
            _write_entries(root / name, entries, entries | {x.key: x.after for x in file_edits})
        for directory in {Path(path).parent for move in moves for path in move}:
            for parent in [directory, *directory.parents][:-2]:  # Not data/ itself.
                with suppress(OSError):  # It is not empty.
                    (root / parent).rmdir()
        write_atomic(self._workspace.trash / action.id / PLAN_FILE, json.dumps(asdict(action)))
        self._pending_file.unlink()


def format_entries(entries: dict[str, Any]) -> str:
    """Return JSON with a line for each of `entries` that is not None, so that it merges well."""
    lines = (
        json.dumps({k: v}, ensure_ascii=False)[1:-1]
        for k, v in sorted(entries.items())
        if v is not None
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _write_entries(file: Path, before: dict[str, Any], after: dict[str, Any]) -> None:
    if all(value is None for value in after.values()):
        file.unlink(missing_ok=True)
    elif format_entries(before) != format_entries(after):
        write_atomic(file, format_entries(after))


def _read_action(file: Path) -> Action:
    fields = json.loads(file.read_bytes())
    steps = {
        "moves": [*map(Move._make, fields["moves"])],
        "edits": [*map(Edit._make, fields["edits"])],
    }
    return Action(**fields | steps)


def _move_file(source: Path, destination: Path) -> None:
    """Do what is left of the move. If `destination` is another file, `source` stays."""
    if not source.exists():
        return
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.rename(destination)
        except OSError as error:
            if error.errno != errno.EXDEV:  # data/ may be on another file system.
                raise
            write_atomic(destination, source.read_bytes())
        else:
            return
    if filecmp.cmp(source, destination, shallow=False):
        source.unlink()

"""The state of a workspace's registered model, as `hffsl status` shows it."""

from contextlib import suppress
from functools import partial

from hffsl.errors import HffslError
from hffsl.tracking.local_store import list_database_files
from hffsl.tracking.outcome import DECISION_TIME_TAG, HOLD_TAG
from hffsl.tracking.summary import read_cached, read_champion_rows, read_registry_status
from hffsl.utils.hashing import get_file_signature
from hffsl.utils.text import format_list
from hffsl.workspace.data_snapshot import take_data_snapshot
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import get_data_hash


def get_status_rows(workspace: Workspace) -> dict[str, str]:
    """Return the text of each row of `hffsl status` by its title, in display order."""
    status = read_registry_status(workspace)
    rows = {"Champion": "none yet" if status else "none yet: run `dvc repro`"}
    if champion := status and status.champion:
        rows = read_champion_rows(workspace) | {"Data": champion.tags["data_hash"]}
        if (current_hash := get_data_hash(workspace)) != rows["Data"]:
            rows["Data"] += f" (data.dvc is at {current_hash})"
    describe_changes = partial(_describe_pending_changes, workspace, bool(champion))
    signatures = map(get_file_signature, (workspace.dataset_index, workspace.root / ".dvcignore"))
    inputs = (take_data_snapshot(workspace).digest, *signatures)
    rows["Waiting"] = read_cached(workspace, "waiting", describe_changes, *inputs) or "no changes"
    if status:
        _, challenger, tags = status
        rows["Decision"] = f"{tags.get(DECISION_TIME_TAG, '')} {status.last_decision}".strip()
        if challenger:
            rows["Challenger"] = f"version {challenger.number}, {challenger.decision}"
        if HOLD_TAG in tags:
            rows["Hold"] = f"no candidate is promoted {tags[HOLD_TAG]}"
    return rows


def refresh_status_cache(workspace: Workspace) -> None:
    """Call it after a change to the store, from a process that has imported MLflow already."""
    with suppress(HffslError):
        if list_database_files(workspace):
            get_status_rows(workspace)


def _describe_pending_changes(workspace: Workspace, has_champion: bool) -> str:
    """Return the count and the first classes of each kind of change since the champion."""
    from hffsl.data.diff import group_changes
    from hffsl.tracking.pending import find_pending_changes, load_champion_results

    results = load_champion_results(workspace) if has_champion else None
    try:
        changes = find_pending_changes(workspace, results)
    except HffslError as error:
        return f"unknown: {error}"
    groups = group_changes(x._replace(detail="") if x.kind == "new" else x for x in sorted(changes))
    return "; ".join(f"{count}: {format_list(names)}" for count, names in groups.items())

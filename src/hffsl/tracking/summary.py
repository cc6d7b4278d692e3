"""Cached summaries of the registered model. MLflow is imported only when the store has changed."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hffsl.models.transaction import MANIFEST
from hffsl.tracking.local_store import (
    get_artifact_root,
    list_database_files,
    read_registry_content,
    store_exists,
)
from hffsl.tracking.outcome import DECISION_TAG
from hffsl.utils.hashing import compute_digest, find_source_files, get_file_signature
from hffsl.workspace.paths import Workspace


class VersionSummary(NamedTuple):
    number: str
    tags: dict[str, str]
    artifact_path: str
    """Relative to the embedded store's mlruns/, or else a URI."""

    @property
    def decision(self) -> str:
        return self.tags.get("decision", "undecided")


class VersionInfo(NamedTuple):
    number: str
    created_at: float
    title: str
    """The name of its run."""
    run_path: str
    """Of the run in the MLflow UI."""
    tags: dict[str, str]
    failures: list[tuple[str, str, dict[str, str]]]
    """For the challenger, each failed check's summary, next step, and evidence by class."""


class RegistryStatus(NamedTuple):
    """The aliased versions and the tags of a registered model."""

    champion: VersionSummary | None
    """None while the gate has blocked every version."""
    challenger: VersionSummary | None
    tags: dict[str, str]

    @property
    def last_decision(self) -> str:
        return self.tags.get(DECISION_TAG, "none")

    def describe_aliases(self) -> str:
        """Return a clause that names the champion's version and any challenger's."""
        text = f"version {self.champion.number} is the" if self.champion else "there is no"
        text += " champion"
        if self.challenger:
            text += f", version {self.challenger.number} is {self.challenger.decision}"
        return text


def read_registry_status(workspace: Workspace) -> RegistryStatus | None:
    """Return the status of the registered model of `workspace`, or None if it has no alias."""

    def query() -> object:
        from hffsl.tracking.queries import query_registry_status

        return query_registry_status(workspace)

    if not store_exists(workspace):
        return None
    *versions, tags = read_cached(workspace, "status", query)
    champion, challenger = (version and VersionSummary(*version) for version in versions)
    return RegistryStatus(champion, challenger, tags) if champion or challenger else None


def read_champion_rows(workspace: Workspace) -> dict[str, str]:
    """Return the rows of `hffsl status` that describe the champion of `workspace`, by title."""

    def query() -> object:
        from hffsl.tracking.queries import query_champion_rows

        return query_champion_rows(workspace)

    return dict(read_cached(workspace, "champion", query))


def read_versions(workspace: Workspace) -> list[VersionInfo]:
    """Return the latest versions, newest first."""

    def query() -> object:
        from hffsl.tracking.queries import query_versions

        return query_versions(workspace)

    return [*map(VersionInfo._make, read_cached(workspace, "versions", query))]


def find_champion_path(workspace: Workspace) -> Path | None:
    """Return the champion's directory in the embedded store, or None if there is none."""
    status = read_registry_status(workspace) if list_database_files(workspace) else None
    if not (status and status.champion):
        return None
    directory = get_artifact_root(workspace) / status.champion.artifact_path
    return directory if (directory / MANIFEST).is_file() else None


def read_cached(
    workspace: Workspace, name: str, query: Callable[[], object], *inputs: object
) -> Any:  # noqa: ANN401
    """Return the JSON value of `query`, which depends on the store, params.yaml and `inputs`.

    Only that of an embedded store is cached.
    """
    if (store_content := read_registry_content(workspace)) is None:
        return query()
    files = [workspace.params_file, *find_source_files("tracking")]
    key = compute_digest(
        [repr([time.tzname, inputs, *map(get_file_signature, files)]), *store_content]
    )
    file = workspace.cache / f"registry-{name}.json"
    with suppress(OSError, ValueError, KeyError):
        return json.loads(file.read_bytes())[key]
    value = query()
    with suppress(OSError):  # A workspace may be read-only.
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({key: value}))
    return value

"""The location of the MLflow store, and direct access to the embedded SQLite store.

This module does not import MLflow, which takes seconds.
"""

import filecmp
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from hffsl.errors import HffslError
from hffsl.models.serialization import NETWORK
from hffsl.models.transaction import link_or_copy
from hffsl.workspace.paths import Workspace

DATABASE = "mlflow.db"
MODEL_ARTIFACT = "model"
EVIDENCE_ARTIFACT = "reports/gate.json"
RESULTS_ARTIFACT = "reports/results.parquet"
# Long enough for another process to migrate the schema.
LOCK_TIMEOUT_SECONDS = 120
RUN_ARTIFACT_URI = re.compile(r"file:.*/mlruns/(?P<path>(?P<run_id>[0-9a-f]{32})/artifacts(/.*)?)")
REGISTRY_TABLES_QUERY = (
    "select name from sqlite_master where type = 'table' and (name = 'alembic_version' "
    "or name like 'registered_model%' or name like 'model_version%')"
)
ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def get_configured_uri() -> str | None:
    """Return MLFLOW_TRACKING_URI, or None if it is unset or empty."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_tracking_uri(workspace: Workspace) -> str:
    """Return the configured tracking URI, or else that of the embedded store of `workspace`."""
    return get_configured_uri() or build_sqlite_uri(workspace.home / DATABASE)


def build_sqlite_uri(file: Path) -> str:
    """Return the SQLAlchemy URI of the SQLite database in `file`."""
    return f"sqlite:///{quote(file.as_posix(), '/: ')}"


def get_registry_uri(workspace: Workspace) -> str:
    """Return MLFLOW_REGISTRY_URI, or else the tracking URI of `workspace`."""
    return os.environ.get("MLFLOW_REGISTRY_URI") or get_tracking_uri(workspace)


def get_artifact_root(workspace: Workspace) -> Path:
    """Return the artifact directory of the embedded store of `workspace`."""
    return workspace.home / "mlruns"


def store_exists(workspace: Workspace) -> bool:
    """Return whether a store is configured, or `workspace` has an embedded one."""
    return bool(get_configured_uri()) or (workspace.home / DATABASE).exists()


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Connect to an existing SQLite file, which may be read-only. Commit on exit."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    try:
        database = sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)
        with closing(database), database:
            yield database
    except sqlite3.DatabaseError as error:
        action = "written" if error.sqlite_errorname.startswith("SQLITE_READONLY") else "read"
        raise HffslError(f"{path} cannot be {action}: {error}") from error


def list_database_files(workspace: Workspace) -> list[Path] | None:
    """Return the embedded database's file and its journals, or None for another store."""
    if get_configured_uri() or get_registry_uri(workspace) != get_tracking_uri(workspace):
        return None
    # The patterns match SQLite's journal files, and not the backups.
    return [*workspace.home.glob(DATABASE), *sorted(workspace.home.glob(f"{DATABASE}-*"))]


def read_registry_rows(workspace: Workspace) -> list[object] | None:
    """Return the embedded registry's rows, or None for another store.

    A running pipeline's metrics do not change them.
    """
    if not list_database_files(workspace):
        return None
    with open_database(workspace.home / DATABASE) as database:
        tables = database.execute(REGISTRY_TABLES_QUERY).fetchall()
        return [database.execute(f"select * from {name}").fetchall() for (name,) in tables]  # noqa: S608


def read_registry_content(workspace: Workspace) -> list[bytes] | None:
    """Return `read_registry_rows` and the names of the runs' files, as bytes."""
    rows = read_registry_rows(workspace)
    return None if rows is None else [repr(rows).encode(), *_list_artifacts(workspace)]


def read_store_state(workspace: Workspace) -> list[bytes] | None:
    """Return all that the promote stage reads of the embedded store, or None for another store."""
    if (files := list_database_files(workspace)) is None:
        return None
    from importlib.metadata import version

    content = [bytes(workspace.home), version("mlflow-skinny").encode()]
    for file in files:
        with suppress(FileNotFoundError):  # A journal lasts for one transaction.
            content.append(file.read_bytes())
    return content + _list_artifacts(workspace)


def _list_artifacts(workspace: Workspace) -> list[bytes]:
    root = get_artifact_root(workspace)
    return sorted(bytes(file.relative_to(root)) for file in root.glob("*/artifacts/*/*"))


def find_local_artifact(workspace: Workspace, uri: str) -> Path | None:
    """Return the path in this workspace of an artifact `uri` that was recorded at any location.

    Return None if `uri` does not belong to a run in the embedded store's mlruns/.
    """
    if not (match := RUN_ARTIFACT_URI.fullmatch(uri)):
        return None
    with open_database(workspace.home / DATABASE) as database:
        runs = database.execute("select 1 from runs where run_uuid = ?", [match["run_id"]])
        return get_artifact_root(workspace) / unquote(match["path"]) if runs.fetchall() else None


def deduplicate_network_file(workspace: Workspace, run_id: str) -> None:
    """In the embedded store, hard-link the network of `run_id` to an identical previous one."""
    files = get_artifact_root(workspace).glob(f"*/artifacts/model/{NETWORK}")
    files_by_run = {file.parents[2].name: file for file in files}
    if (new_file := files_by_run.pop(run_id, None)) and files_by_run:
        previous_file = max(files_by_run.values(), key=os.path.getctime)
        if filecmp.cmp(new_file, previous_file, shallow=False):
            link_or_copy(previous_file, new_file)


def relocate_store(workspace: Workspace) -> None:
    """Point the embedded store at this workspace's mlruns/, if it was moved or copied.

    Call it before logging a run or starting the MLflow UI, and never to read a model. MLflow keeps
    absolute paths and has no API to change them.
    """
    if get_configured_uri() or not store_exists(workspace):
        return
    current_root = get_artifact_root(workspace).as_uri()
    with open_database(workspace.home / DATABASE) as database:
        if not database.execute("select 1 from sqlite_master where name = 'runs'").fetchone():
            return  # MLflow has not created its tables yet.
        old_roots = database.execute(
            "select distinct artifact_location from experiments "
            "where artifact_location like 'file:%/mlruns' and artifact_location != ?",
            [current_root],
        )
        for (old_root,) in old_roots.fetchall():
            for table, column in ARTIFACT_COLUMNS:
                database.execute(
                    f"update {table} set {column} = :new || substr({column}, length(:old) + 1) "  # noqa: S608
                    f"where instr({column}, :old) = 1",
                    {"old": old_root, "new": current_root},
                )

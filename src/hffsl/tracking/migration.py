"""Creates the embedded MLflow database, and migrates it to the installed MLflow's schema."""

import sqlite3
import sys
from contextlib import closing
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow.db
from alembic.script import ScriptDirectory
from mlflow import MlflowClient
from mlflow.store import db_migrations

from hffsl.errors import HffslError, wrap_errors
from hffsl.tracking.local_store import DATABASE, build_sqlite_uri, open_database
from hffsl.utils.files import write_atomic
from hffsl.utils.hashing import FileSignature, get_file_signature
from hffsl.workspace.paths import Workspace

# A workspace's .gitignore covers mlflow.db*.
BACKUP_DIRECTORY = f"{DATABASE}.backups"


def prepare_database(workspace: Workspace, *, read_only: bool) -> Path:
    """Return a database with the current schema: the workspace's, or a temporary migrated copy.

    With `read_only`, an older database stays as it is, since the workspace may be mounted read-only
    or be trained by an installation with an older MLflow.
    """
    database = workspace.home / DATABASE
    if not database.exists():
        _create_database(workspace)
    if not _is_outdated(database):
        return database
    if read_only:
        return Path(_create_migrated_copy(database, get_file_signature(database)).name, DATABASE)
    with workspace.get_lock("store"):
        if _is_outdated(database):  # Another process may have migrated it meanwhile.
            _migrate_database(database)
    return database


def _create_database(workspace: Workspace) -> None:
    """Create it atomically: MLflow creates its tables in many steps, and cannot resume."""
    with workspace.get_lock("store"), TemporaryDirectory(dir=workspace.cache) as directory:
        if not (workspace.home / DATABASE).exists():
            temporary_path = Path(directory, DATABASE)
            MlflowClient(build_sqlite_uri(temporary_path)).search_experiments()
            temporary_path.replace(workspace.home / DATABASE)


@cache
def _get_known_revisions() -> list[str]:
    """Return the schema revisions of the installed MLflow, newest first."""
    scripts = ScriptDirectory(db_migrations.__path__[0])
    return [script.revision for script in scripts.walk_revisions()]


def _read_revision(connection: sqlite3.Connection) -> str | None:
    if not connection.execute("pragma table_info(alembic_version)").fetchall():
        return None
    [(revision,)] = connection.execute("select max(version_num) from alembic_version")
    return str(revision) if revision else None


def _is_outdated(database: Path) -> bool:
    with open_database(database) as connection:
        revision = _read_revision(connection)
    if revision and revision not in _get_known_revisions():
        raise HffslError(
            f"{database} has schema revision {revision}, from a newer MLflow than the installed "
            f"{mlflow.__version__}: run `pip install --upgrade mlflow`"
        )
    return revision != _get_known_revisions()[0]


@lru_cache(maxsize=2)
def _create_migrated_copy(database: Path, _signature: FileSignature) -> TemporaryDirectory[str]:
    """The copy is deleted when it leaves the cache, or when the process exits."""
    directory = TemporaryDirectory()
    with open_database(database) as connection:
        _copy_database(connection, Path(directory.name, DATABASE))
    _upgrade_schema(Path(directory.name, DATABASE), database)
    return directory


def _migrate_database(database: Path) -> None:
    """Back up `database`, migrate a copy, and write the copy back in one SQLite transaction.

    Unlike a rename, the transaction is seen by processes that have the file open.
    """
    with open_database(database) as connection, TemporaryDirectory() as directory:
        # Locked until the connection closes, or a write after the copy would be overwritten.
        connection.executescript("begin exclusive; pragma locking_mode = exclusive; commit")
        copy = Path(directory, DATABASE)
        _copy_database(connection, copy)
        backup = database.parent / BACKUP_DIRECTORY / f"{_read_revision(connection) or 'base'}.db"
        write_atomic(backup, copy.read_bytes())
        _upgrade_schema(copy, database)
        with open_database(copy) as migrated:
            migrated.backup(connection)
    sys.stderr.write(f"Migrated {DATABASE} to MLflow {mlflow.__version__}; backup: {backup}\n")


def _copy_database(connection: sqlite3.Connection, target: Path) -> None:
    with closing(sqlite3.connect(target)) as copy:
        connection.backup(copy)


def _upgrade_schema(copy: Path, database: Path) -> None:
    description = f"{database} could not be migrated to MLflow {mlflow.__version__}"
    # A migration script may raise any type.
    with wrap_errors(f"{description}, and is unchanged", Exception):
        mlflow.db.upgrade.main([build_sqlite_uri(copy)], standalone_mode=False)

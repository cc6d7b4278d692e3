"""The embedded MLflow store in a moved or copied workspace, and after an MLflow upgrade."""

import shutil
import sqlite3
from contextlib import closing

import mlflow.pyfunc
import pytest
from alembic import command
from alembic.script import ScriptDirectory
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base
from sqlalchemy import create_engine

import hffsl
from hffsl.pipeline.runner import run_stage
from hffsl.tracking.local_store import build_sqlite_uri, read_store_state
from hffsl.tracking.registry import open_registry
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli
from tests.support.workspaces import copy_workspace, get_registry_state, query_store, read_files

CLASS_COUNT = 24 + 12 + 1
MIGRATION_COUNT = 10


def read_revision(workspace):
    return query_store(workspace, "select version_num from alembic_version")[0][0]


def dump_database(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


@pytest.fixture(scope="module")
def outdated_database(trained_template, tmp_path_factory):
    """The template's rows, in the schema that MLflow had `MIGRATION_COUNT` migrations ago."""
    path = tmp_path_factory.mktemp("outdated") / "mlflow.db"
    config = _get_alembic_config(build_sqlite_uri(path))
    revision = list(ScriptDirectory.from_config(config).walk_revisions())[MIGRATION_COUNT].revision
    Base.metadata.create_all(create_engine(build_sqlite_uri(path)))
    command.upgrade(config, revision)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("attach ? as source", [str(trained_template.root / "mlflow.db")])
        tables = "select name from sqlite_master where type = 'table' and name != 'alembic_version'"
        for (table,) in database.execute(tables).fetchall():
            names = "select name from pragma_table_info(:table, '{}')"
            query = f"{names.format('main')} intersect {names.format('source')}"
            columns = ", ".join(
                f'"{name}"' for (name,) in database.execute(query, {"table": table})
            )
            if columns:
                database.execute(
                    f"replace into main.{table} ({columns}) select {columns} from source.{table}"  # noqa: S608
                )
    return path


@pytest.fixture
def outdated_workspace(trained_workspace, outdated_database):
    shutil.copy(outdated_database, trained_workspace.root)
    return trained_workspace


def test_reading_moved_workspace_leaves_store_unchanged(trained_workspace, tmp_path, monkeypatch):
    run_stage("promote", trained_workspace)
    moved = Workspace(trained_workspace.root.rename(tmp_path / "moved 100%"))
    monkeypatch.chdir(moved.data)
    database, artifacts = (moved.root / "mlflow.db").read_bytes(), read_files(moved.root / "mlruns")

    with open_registry(moved, read_only=True) as registry:
        run_id = registry.get_champion().run_id
        registry.client.download_artifacts(run_id, "dvc", str(tmp_path / "download"))
    assert (tmp_path / "download/dvc/data.dvc").is_file()
    for reference in (None, "models:/hffsl@champion", "models:/hffsl/2", f"runs:/{run_id}/model"):
        assert len(hffsl.load(reference).classes) == CLASS_COUNT
    assert "hffsl version 2" in invoke_cli(moved.root, "status").stdout
    invoke_cli(moved.root, "export", tmp_path / "exported")

    assert (moved.root / "mlflow.db").read_bytes() == database
    assert read_files(moved.root / "mlruns") == artifacts
    assert not trained_workspace.root.exists()


def test_copy_never_uses_artifacts_of_original(trained_workspace, tmp_path, monkeypatch):
    shutil.rmtree(trained_workspace.root / "mlruns")
    run_stage("promote", trained_workspace)  # Logs the files of version 2 again.
    copy = copy_workspace(trained_workspace, tmp_path / "copy")
    monkeypatch.chdir(copy.root)
    shutil.rmtree(copy.root / "mlruns")
    for reference in (None, "models:/hffsl/2"):
        with pytest.raises(hffsl.HffslError):
            hffsl.load(reference)
    run_stage("promote", copy)
    assert len(hffsl.load().classes) == CLASS_COUNT


def test_promote_stage_relocates_moved_store_for_mlflow(trained_workspace, tmp_path, monkeypatch):
    run_stage("promote", trained_workspace)
    moved = Workspace(trained_workspace.root.rename(tmp_path / "moved"))
    monkeypatch.chdir(moved.root)
    run_stage("promote", moved)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_sqlite_uri(moved.root / "mlflow.db"))
    assert mlflow.pyfunc.load_model("models:/hffsl@champion").metadata.signature


def test_reading_outdated_store_leaves_it_unchanged(outdated_workspace, outdated_database):
    assert "hffsl version 2" in invoke_cli(outdated_workspace.root, "status").stdout
    for reference in (None, "models:/hffsl@champion"):
        assert len(hffsl.load(reference).classes) == CLASS_COUNT
    assert (outdated_workspace.root / "mlflow.db").read_bytes() == outdated_database.read_bytes()


def test_writing_backs_up_and_migrates_outdated_store(
    outdated_workspace, outdated_database, trained_template
):
    backup = outdated_workspace.root / f"mlflow.db.backups/{read_revision(outdated_workspace)}.db"
    assert str(backup) in invoke_cli(outdated_workspace.root, "rollback").stderr
    assert dump_database(backup) == dump_database(outdated_database)
    assert read_revision(outdated_workspace) == read_revision(trained_template)
    assert get_registry_state(outdated_workspace) == (2, 2, {"champion": 1, "challenger": 2})

    state = read_store_state(outdated_workspace)
    backup.unlink()
    assert read_store_state(outdated_workspace) == state


def test_migration_locks_store_and_failure_leaves_it_unchanged(
    outdated_workspace, outdated_database, monkeypatch
):
    database, upgrade = outdated_workspace.root / "mlflow.db", command.upgrade

    def upgrade_partly_then_write(config, _revision):
        upgrade(config, "+1")
        with closing(sqlite3.connect(database, timeout=0)) as connection, connection:
            connection.execute("delete from registered_model_aliases")

    monkeypatch.setattr(command, "upgrade", upgrade_partly_then_write)
    error = invoke_cli(outdated_workspace.root, "rollback", succeeds=False).stderr
    assert error.endswith("and is unchanged: database is locked\n")
    assert database.read_bytes() == outdated_database.read_bytes()


@pytest.mark.parametrize("command_name", ["status", "rollback"])
def test_newer_store_is_rejected_in_one_line(command_name, trained_workspace):
    query_store(trained_workspace, "update alembic_version set version_num = 'f0f0f0f0f0f0'")
    database = (trained_workspace.root / "mlflow.db").read_bytes()
    [line] = invoke_cli(trained_workspace.root, command_name, succeeds=False).stderr.splitlines()
    assert "revision f0f0f0f0f0f0, from a newer MLflow" in line
    assert (trained_workspace.root / "mlflow.db").read_bytes() == database

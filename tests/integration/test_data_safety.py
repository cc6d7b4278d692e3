"""No pipeline run, recovery or hint loses images: empty data/, truncated DVC files, `dvc gc`."""

import shutil
import time
from contextlib import chdir
from types import SimpleNamespace

import dvc.repo.checkout
import pandas as pd
import pytest
from dvc.output import Output
from dvc.repo import Repo

from hffsl.config.io import read_yaml
from hffsl.orchestration.retraining import RetrainingRun
from hffsl.workspace.dvc_files import repair_dvc_files
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli, run_command
from tests.support.compatibility import extract_fixture
from tests.support.images import write_class
from tests.support.pipelines import configure_workspace, reproduce
from tests.support.workspaces import copy_workspace, get_registry_state, read_files


@pytest.fixture(scope="module")
def three_version_template(dvc_template, tmp_path_factory):
    """Versions 2 and 3 are in no commit, and only version 2 has the class `temporary`."""
    workspace = copy_workspace(dvc_template, tmp_path_factory.mktemp("three-versions") / "shop")
    for label in ("added", "temporary"):
        write_class(workspace.data, label)
    (workspace.root / "staged.txt").touch()
    run_command(workspace.root, "git", "add", "staged.txt")
    git_state = get_git_state(workspace)
    reproduce(workspace)
    version_2 = SimpleNamespace(
        files=read_files(workspace.data),
        params=workspace.params_file.read_text(),
        split=pd.read_parquet(workspace.split),
    )
    shutil.rmtree(workspace.data / "temporary")
    configure_workspace(workspace, evaluate={"unknown_share": 0.3})
    reproduce(workspace)
    return SimpleNamespace(workspace=workspace, version_2=version_2, git_state=git_state)


@pytest.fixture
def workspace(three_version_template, tmp_path, monkeypatch):
    workspace = copy_workspace(three_version_template.workspace, tmp_path / "shop")
    monkeypatch.chdir(workspace.root)
    return workspace


def get_git_state(workspace):
    commands = (("symbolic-ref", "HEAD"), ("rev-parse", "HEAD"), ("ls-files", "--stage"))
    return [run_command(workspace.root, "git", *command) for command in commands]


def list_tags(workspace):
    return run_command(workspace.root, "git", "tag").split()


def run_retraining(workspace, method):
    """Run the `retrain` flow's logic with DVC in process. Return the stages that ran."""
    stages = []
    dvc_runner = SimpleNamespace(
        run=lambda _command: stages.extend(reproduce(workspace).stages), has_remote=lambda: False
    )
    getattr(RetrainingRun(workspace, dvc_runner, print, print, lambda: None), method)()
    return stages


@pytest.mark.parametrize("stray_file_name", [None, ".DS_Store", "NOT_MOUNTED.txt"])
def test_empty_data_is_not_recorded_and_checkout_after_remount_deletes_nothing(
    stray_file_name, workspace
):
    files, pointer = read_files(workspace.data), read_yaml(workspace.data_pointer)
    workspace.data.rename(workspace.root.parent / "unmounted")
    workspace.data.mkdir()
    if stray_file_name:
        (workspace.data / stray_file_name).write_text("text")
    error = reproduce(workspace, succeeds=False).error
    assert error.startswith("data/ has no images: mount it")
    assert not any(command in error for command in ("checkout", "pull"))
    assert read_yaml(workspace.data_pointer) == pointer

    shutil.rmtree(workspace.data)
    (workspace.root.parent / "unmounted").rename(workspace.data)
    with Repo() as repo:
        repo.checkout("data.dvc")
    assert read_files(workspace.data) == files


def test_empty_data_before_first_run_keeps_committed_version(dvc_workspace):
    dvc_workspace.lock_file.unlink()
    pointer = dvc_workspace.data_pointer.read_text()
    shutil.rmtree(dvc_workspace.data)
    dvc_workspace.data.mkdir()
    reproduce(dvc_workspace, succeeds=False)
    assert dvc_workspace.data_pointer.read_text() == pointer


def test_in_place_experiment_restores_data_that_dvc_deleted(workspace, monkeypatch):
    """A file that is added between DVC's hashing and caching makes its checkout delete data/."""
    write_class(workspace.data, "not trained yet")
    files, start_time = read_files(workspace.data), time.time()
    commit, checkout = Output.commit, dvc.repo.checkout.checkout

    def add_class_and_commit(*arguments, **options):
        monkeypatch.setattr(Output, "commit", commit)
        write_class(workspace.data, "during hashing")
        commit(*arguments, **options)

    def check_out_and_add_class(*arguments, **options):
        checkout(*arguments, **options)
        assert not workspace.data.exists()
        write_class(workspace.data, "after checkout")

    monkeypatch.setattr(Output, "commit", add_class_and_commit)
    monkeypatch.setattr(dvc.repo.checkout, "checkout", check_out_and_add_class)
    monkeypatch.setattr("hffsl.pipeline.experiments._get_dvc_start_time", lambda: start_time)
    error = reproduce(workspace, succeeds=False, as_experiment=True).error
    assert f"{len(files) + 8} older files restored" in error
    assert read_files(workspace.data).items() > files.items()
    assert read_yaml(workspace.data_pointer)["outs"][0]["nfiles"] == len(files) + 8


def test_each_version_gets_tag_without_change_to_branch_or_index(workspace, three_version_template):
    tags = list_tags(workspace)
    assert [tag[:-9] for tag in tags] == [f"hffsl/my-shop-v{number}" for number in (1, 2, 3)]
    assert get_git_state(workspace) == three_version_template.git_state
    for file in (workspace.data_pointer, workspace.params_file):
        assert (
            run_command(workspace.root, "git", "show", f"{tags[2]}:{file.name}") == file.read_text()
        )
    assert "evaluate:" in run_command(workspace.root, "git", "show", f"{tags[2]}:dvc.lock")


@pytest.mark.parametrize("scope", ["all_tags", "all_commits"])
def test_version_data_survives_dvc_gc(scope, workspace, three_version_template):
    with Repo() as repo:
        repo.gc(**{scope: True})
    assert "holds the 328 files" in invoke_cli(workspace.root, "restore", 2, "../restored").stdout
    assert (
        read_files(workspace.root.parent / "restored/data")
        == three_version_template.version_2.files
    )


def test_restore_creates_workspace_that_reproduces_split(
    workspace, three_version_template, tmp_path
):
    files = read_files(workspace.data)
    invoke_cli(workspace.root, "restore", 2, tmp_path / "new/version 2")
    restored = Workspace(tmp_path / "new/version 2")
    assert restored.params_file.read_text() == three_version_template.version_2.params
    reproduce(restored, "split")
    pd.testing.assert_frame_equal(
        pd.read_parquet(restored.split), three_version_template.version_2.split
    )
    assert read_files(workspace.data) == files


def test_restore_fetches_from_remote_or_names_missing_data(workspace, tmp_path):
    shutil.move(workspace.root / ".dvc/cache", tmp_path / "remote")
    error = invoke_cli(workspace.root, "restore", 2, tmp_path / "out", succeeds=False).stderr
    assert "version 2 is in neither DVC's cache nor its default remote" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["remote", "shop"]

    with Repo() as repo, repo.config.edit() as config:
        config["remote"]["backup"] = {"url": "../remote"}
        config["core"]["remote"] = "backup"
    invoke_cli(workspace.root, "restore", 2, tmp_path / "out")
    assert len(read_files(tmp_path / "out/data/temporary")) == 8


@pytest.mark.parametrize(
    ("version", "directory", "message"),
    [
        (2, ".", "is not empty"),
        (2, "params.yaml", "is not empty"),
        (2, "data/new", "is inside data/"),
        (9, "../new", "has no version 9"),
    ],
)
def test_restore_rejects_invalid_arguments(version, directory, message, workspace):
    files = read_files(workspace.data)
    assert (
        message in invoke_cli(workspace.root, "restore", version, directory, succeeds=False).stderr
    )
    assert read_files(workspace.data) == files


def test_versions_from_release_get_tags_and_can_be_restored(tmp_path):
    workspace = Workspace(extract_fixture("shop", tmp_path))
    invoke_cli(workspace.root, "stage", "promote")
    assert [tag[:-9] for tag in list_tags(workspace)] == ["hffsl/shop-v1", "hffsl/shop-v2"]
    invoke_cli(workspace.root, "restore", 1, tmp_path / "restored")
    expected = {k: v for k, v in read_files(workspace.data).items() if "late" not in k}
    assert read_files(tmp_path / "restored/data") == expected


@pytest.mark.parametrize(
    ("names", "method"),
    [(["dvc.lock"], "run"), (["data.dvc"], "run_if_stale"), (["dvc.lock", "data.dvc"], "run")],
)
def test_retraining_recovers_from_emptied_dvc_files_without_training(names, method, workspace):
    files, pointer = read_files(workspace.data), read_yaml(workspace.data_pointer)
    registry = get_registry_state(workspace)
    for name in names:
        (workspace.root / name).write_text("")
    assert set(run_retraining(workspace, method)) <= {"validate", "split", "imprint"}
    assert read_yaml(workspace.data_pointer) == pointer
    assert read_files(workspace.data) == files
    assert get_registry_state(workspace) == registry


def test_status_repairs_emptied_dvc_files(workspace):
    for file in (workspace.lock_file, workspace.data_pointer):
        file.write_text("")
    result = invoke_cli(workspace.root, "status")
    assert "dvc.lock was truncated" in result.stderr
    assert "version 3" in result.stdout
    assert "pretrain" not in reproduce(workspace).stages


@pytest.mark.parametrize("name", ["dvc.lock", "data.dvc"])
def test_dvc_loads_its_files_after_repair_of_any_prefix(name, workspace):
    content = (workspace.root / name).read_bytes()
    for length in range(0, len(content), len(content) // 12):
        (workspace.root / name).write_bytes(content[:length])
        repair_dvc_files(workspace, print)
        with Repo() as repo:
            assert len(repo.index.stages) == 9
        assert read_yaml(workspace.data_pointer)["outs"][0]["md5"].endswith(".dir")


def test_data_pointer_is_rebuilt_without_lock_file_or_git_history(workspace):
    pointer = read_yaml(workspace.data_pointer)
    run_command(workspace.root, "git", "update-ref", "-d", "HEAD")
    workspace.lock_file.unlink()
    workspace.data_pointer.write_text("")
    with chdir(workspace.root):
        assert repair_dvc_files(workspace, print)
    assert read_yaml(workspace.data_pointer) == pointer


def test_repair_leaves_merge_conflict_to_user(workspace):
    workspace.lock_file.write_text("<<<<<<< HEAD\nschema: '2.0'\n=======\n")
    assert not repair_dvc_files(workspace, print)
    assert workspace.lock_file.exists()


def test_status_repairs_empty_rwlock(dvc_workspace):
    (dvc_workspace.root / ".dvc/tmp/rwlock").write_bytes(b"")
    assert "RWLock" in reproduce(dvc_workspace, succeeds=False).error
    assert "rwlock was truncated" in invoke_cli(dvc_workspace.root, "status").stderr
    assert reproduce(dvc_workspace).stages == []

"""Opening an MLflow experiment terminates the runs of dead processes, and no others."""

import platform
import shutil
import time

import pytest

from hffsl.config.schema import Params
from hffsl.tracking.client import get_experiment_id, open_client
from hffsl.tracking.experiment import RUN_TIMEOUT_SECONDS, SOURCE, SOURCE_TAG, Experiment
from hffsl.workspace.paths import Workspace
from tests.support.commands import start_process


@pytest.fixture
def workspace(empty_store, tmp_path):
    shutil.copy(empty_store, tmp_path)
    return Workspace(tmp_path)


@pytest.fixture
def client(workspace):
    with open_client(workspace) as client:
        yield client


def create_run(client, workspace, tags, age_seconds=0):
    """Create a run with the status RUNNING, and return its ID."""
    experiment_id = get_experiment_id(client, workspace, "shop")
    start_time = int(1000 * (time.time() - age_seconds))
    return client.create_run(experiment_id, start_time, {SOURCE_TAG: SOURCE} | tags).info.run_id


def reopen_and_get_status(client, workspace, run_id):
    Experiment(client, workspace, "shop")
    return client.get_run(run_id).info.status


def test_run_in_progress_is_not_terminated(client, workspace):
    with Experiment(client, workspace, "shop").start_run("run", {}, Params(), {}, {}) as run_id:
        assert reopen_and_get_status(client, workspace, run_id) == "RUNNING"
    assert reopen_and_get_status(client, workspace, run_id) == "FINISHED"


def test_local_run_is_terminated_only_after_its_process_exits(client, workspace):
    with start_process(workspace.root, "sleep", "60") as process:
        run_id = create_run(client, workspace, {"host": platform.node(), "pid": str(process.pid)})
        assert reopen_and_get_status(client, workspace, run_id) == "RUNNING"
    assert reopen_and_get_status(client, workspace, run_id) == "KILLED"


@pytest.mark.parametrize(
    ("tags", "age_seconds", "expected_status"),
    [
        # The PID is above Linux's limit, so no local process has it.
        pytest.param({"host": "other", "pid": "9999999"}, 60, "RUNNING", id="other host"),
        pytest.param(
            {"host": "other", "pid": "1"}, RUN_TIMEOUT_SECONDS + 1, "KILLED", id="timeout"
        ),
        pytest.param({}, 0, "KILLED", id="release 0.1.0, without a pid tag"),
        pytest.param({SOURCE_TAG: "train.py"}, RUN_TIMEOUT_SECONDS + 1, "RUNNING", id="not hffsl"),
    ],
)
def test_run_without_local_process_is_terminated_by_age_and_source(
    tags, age_seconds, expected_status, client, workspace
):
    run_id = create_run(client, workspace, tags, age_seconds)
    assert reopen_and_get_status(client, workspace, run_id) == expected_status

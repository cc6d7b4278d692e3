"""A failed run gives one clear message, and changes neither the registry nor data/."""

import re
import socket
import traceback
from pathlib import Path

import pytest

import hffsl
from hffsl.utils.environment import LOOPBACK
from tests.support.commands import invoke_cli
from tests.support.pipelines import configure_workspace, reproduce
from tests.support.workspaces import (
    DIVERGING_PARAMS,
    get_registry_state,
    query_store,
    read_files,
)


@pytest.fixture
def closed_address():
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        yield f"{LOOPBACK}:{reserved.getsockname()[1]}"


@pytest.fixture
def unresponsive_address(monkeypatch):
    """The kernel accepts connections to it, and nothing reads from them."""
    monkeypatch.setattr("hffsl.tracking.remote.CONNECT_TIMEOUT_SECONDS", 1)
    with socket.create_server((LOOPBACK, 0)) as listener:
        yield f"{LOOPBACK}:{listener.getsockname()[1]}"


def reproduce_with_error(workspace):
    """Return the message of a run that must fail."""
    data, registry = read_files(workspace.data), get_registry_state(workspace)
    message = reproduce(workspace, succeeds=False).error
    assert read_files(workspace.data) == data
    assert get_registry_state(workspace) == registry
    assert query_store(workspace, "select status from runs where status = 'RUNNING'") == []
    assert "\n" not in message
    return message


def test_nan_loss_names_learning_rate(dvc_workspace):
    configure_workspace(dvc_workspace, **DIVERGING_PARAMS)
    message = reproduce_with_error(dvc_workspace)
    assert re.match(r"finetune: the loss is .* lower finetune\.lr", message)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_names_stage_and_workspace(dvc_workspace):
    configure_workspace(dvc_workspace, evaluate={"unknown_share": 0.3})
    (dvc_workspace.root / "reports/.metrics.json.part").symlink_to("/dev/full")
    message = reproduce_with_error(dvc_workspace)
    assert re.fullmatch("evaluate: .*my shop.*: No space left on device", message)
    assert not dvc_workspace.metrics.exists()


def test_unreachable_tracking_server_is_named(dvc_workspace, closed_address, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{closed_address}")
    message = reproduce_with_error(dvc_workspace)
    assert message.startswith(f"MLflow at http://me:***@{closed_address}: cannot be reached")


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me@{}/mlflow?password={}",
        "postgresql://me:{1}@{0}/mlflow",
        "http://{}/?access_token={}",
        "http://me:{1}@{0}",
    ],
)
def test_unreachable_store_leaks_no_secret(uri, closed_address, monkeypatch, capfd, caplog):
    secret = "hunter2"  # noqa: S105
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(closed_address, secret))
    with pytest.raises(hffsl.HffslError, match="cannot be reached") as error_info:
        hffsl.load("models:/hffsl@champion")
    output = [*traceback.format_exception(error_info.value), *capfd.readouterr(), caplog.text]
    assert secret not in "".join([*output, repr(error_info.value)])
    assert uri.format(closed_address, "***") in str(error_info.value)


@pytest.mark.parametrize("uri", ["postgresql://me@{}/mlflow", "http://{}"])
def test_unresponsive_store_times_out(uri, unresponsive_address, workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(unresponsive_address))
    error = invoke_cli(workspace.root, "status", succeeds=False).stderr
    assert "cannot be reached (no response in 1 s)" in error


@pytest.mark.parametrize("cron", ["99 * * * *", "0 0 31 2 *", "0 0 * * 5L"])
def test_deploy_rejects_cron_before_contacting_prefect(
    cron, workspace, closed_address, monkeypatch
):
    monkeypatch.setenv("PREFECT_API_URL", f"http://{closed_address}/api")
    configure_workspace(workspace, schedule={"cron": cron})
    error = invoke_cli(workspace.root, "deploy", succeeds=False).stderr
    assert error.startswith(f"error: params.yaml: schedule.cron is '{cron}'")


def test_failed_backbone_download_is_named(dvc_workspace, closed_address, tmp_path, monkeypatch):
    url_template = f"http://{closed_address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://{closed_address}")
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    backbone = "timm/resnet18.a1_in1k"
    configure_workspace(dvc_workspace, pretrain={"backbone": backbone, "pretrained": True})
    assert f"'{backbone}' could not be loaded" in reproduce_with_error(dvc_workspace)


def test_run_that_was_killed_during_logging_is_terminated(dvc_workspace):
    query_store(dvc_workspace, "update runs set status = 'RUNNING'")
    # The run is from the template's directory, so only its age shows that it is orphaned.
    query_store(dvc_workspace, "update tags set value = '0' where key = 'heartbeat'")
    assert reproduce(dvc_workspace).stages == []
    statuses = query_store(dvc_workspace, "select status from runs order by 1")
    assert statuses == [("FINISHED",), ("KILLED",)]
    assert get_registry_state(dvc_workspace)[1:] == (1, {"champion": 1})

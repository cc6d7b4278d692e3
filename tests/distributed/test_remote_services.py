"""A workspace on shared services and workers. Ordered scenario: `make test-team` runs it."""

import json
import shutil
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import psutil
import pytest
from mlflow import MlflowClient

from hffsl.pipeline.spec import STAGES
from tests.support.commands import (
    commit_all,
    run_command,
    run_dvc_repro,
    start_process,
    wait_until,
)
from tests.support.images import make_drawing
from tests.support.pipelines import MODEL_NAME, configure_workspace, init_workspace
from tests.support.remote_services import POOLS, RemoteServices
from tests.support.workspaces import DIVERGING_PARAMS, read_files

pytestmark = pytest.mark.team

ENDLESS_TRAINING = {"epochs": 10**6}


def configure_pools(workspace, workers=None, **sections):
    workers = {"gpu_pool": "gpu", "cpu_pool": "cpu"} | (workers or {})
    configure_workspace(workspace, workers=workers, schedule={"cron": "0 0 29 2 *"}, **sections)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with ExitStack() as stack:
        yield RemoteServices(tmp_path_factory.mktemp("services"), stack)


@pytest.fixture(scope="module")
def deployed_workspace(services, tmp_path_factory):
    """The schedule's first run has promoted a champion and pushed, and the result is committed."""
    workspace = init_workspace(tmp_path_factory.mktemp("team") / "my shop")
    configure_pools(workspace)
    run_command(workspace.root, "dvc", "remote", "add", "--default", "team", "s3://dvc/shop")
    run_command(workspace.root, "hffsl", "deploy", **services.environment)
    flow_run = wait_for_ended_runs(services, "retrain", run_count=1)
    assert flow_run["state_name"] == "Promoted", flow_run["state"]["message"]
    commit_all(workspace.root)
    return workspace


@pytest.fixture
def shop(deployed_workspace):
    configure_pools(deployed_workspace)
    return deployed_workspace


@pytest.fixture
def run_in_workspace(shop, services):
    return partial(run_command, shop.root, **services.environment)


@pytest.fixture
def client(services):
    return MlflowClient(services.environment["MLFLOW_TRACKING_URI"])


def get_latest_run(services, flow):
    return services.prefect.get_flow_runs(flow)[-1]


def wait_for_state(services, flow, state_name, timeout=300):
    wait_until(lambda: get_latest_run(services, flow)["state_name"] == state_name, timeout, 0.5)


def wait_for_ended_runs(services, flow, run_count):
    """Wait until `run_count` runs of `flow` have ended, and return the latest."""

    def has_ended():
        return sum(bool(r["end_time"]) for r in services.prefect.get_flow_runs(flow)) >= run_count

    wait_until(has_ended, timeout=600, interval=0.5)
    return get_latest_run(services, flow)


def get_worker_processes(pool):
    descendants = set(psutil.Process().children(recursive=True))
    return [
        process
        for process in psutil.process_iter(["environ"])
        if process in descendants and (process.info["environ"] or {}).get("WORKER_OF") == pool
    ]


def test_prefect_server_rejects_request_without_credentials(services):
    url = f"{services.environment['PREFECT_API_URL']}/flow_runs/count"
    assert httpx.post(url, trust_env=False).status_code == 401


@pytest.mark.usefixtures("shop")
@pytest.mark.parametrize("flow", ["retrain", *STAGES])
def test_flow_ran_on_its_pool(flow, services):
    worker_name = get_latest_run(services, flow)["labels"]["prefect.worker.name"]
    logs = {pool: (services.log_directory / f"{pool}-worker.log").read_text() for pool in POOLS}
    expected_pool = "gpu" if flow in STAGES and STAGES[flow].uses_gpu else "cpu"
    assert [pool for pool, log in logs.items() if worker_name in log] == [expected_pool]


def test_clone_pulls_reruns_nothing_and_predicts(run_in_workspace, services, client, tmp_path):
    assert any(key.endswith("classes.safetensors") for key in services.list_keys("mlflow"))
    assert len(services.list_keys("dvc")) > 39 * 8
    clone = tmp_path / "clone"
    run_in_workspace("git", "clone", "--quiet", ".", clone)
    run_command(clone, "dvc", "pull", **services.environment)
    assert run_dvc_repro(clone, **services.environment) == []
    make_drawing("novel-03", 99).save(tmp_path / "query.png")
    command = ("hffsl", "predict", tmp_path / "query.png", "--format", "jsonl")
    assert json.loads(run_command(clone, *command, **services.environment))["label"] == "novel-03"
    assert [version.version for version in client.search_model_versions()] == ["1"]
    assert not (clone / "mlflow.db").exists()


def test_experiment_on_workers_registers_nothing(run_in_workspace, client):
    output = run_in_workspace("dvc", "exp", "run", "--temp", "-S", "evaluate.unknown_share=0.3")
    assert "an experiment registers nothing" in output
    assert len(client.search_model_versions()) == 1


def test_stage_failure_reaches_dvc_repro(run_in_workspace, shop, services):
    configure_pools(shop, **DIVERGING_PARAMS)
    assert "error: finetune: the loss is" in run_in_workspace("dvc", "repro", succeeds=False)
    assert get_latest_run(services, "finetune")["state_name"] == "Failed"


def test_stage_is_cancelled_after_timeout(run_in_workspace, shop, services):
    idle_processes = set(get_worker_processes("gpu"))
    configure_pools(shop, finetune=ENDLESS_TRAINING, workers={"timeout_minutes": 0.4})
    assert "timed out on the pool 'gpu'" in run_in_workspace("dvc", "repro", succeeds=False)
    wait_for_state(services, "finetune", "Cancelled")
    wait_until(lambda: set(get_worker_processes("gpu")) <= idle_processes)


def test_missing_pool_or_mount_is_reported(run_in_workspace, shop, services, tmp_path):
    configure_pools(shop, workers={"cpu_pool": "typo"})
    assert "no work pool 'typo'" in run_in_workspace("hffsl", "stage", "split", succeeds=False)

    shutil.copy(shop.pipeline_file, tmp_path)
    for root, message in ((tmp_path / "none", "has no workspace at"), (tmp_path, "is a copy")):
        run_count = len(services.prefect.get_flow_runs("split")) + 1
        services.prefect.start_flow_run("split", workspace=str(root), ticket="foreign")
        assert message in wait_for_ended_runs(services, "split", run_count)["state"]["message"]


def test_worker_with_other_tracking_store_promotes_nothing(run_in_workspace):
    output = run_in_workspace("hffsl", "stage", "promote", succeeds=False, MLFLOW_TRACKING_URI="")
    assert "need the same MLFLOW_TRACKING_URI" in output


def test_runs_of_killed_workers_crash_and_release_schedule(shop, services, client):
    configure_pools(shop, finetune=ENDLESS_TRAINING)
    services.prefect.start_flow_run("retrain")
    wait_for_state(services, "finetune", "Running")
    for process in [*get_worker_processes("cpu"), *get_worker_processes("gpu")]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    configure_pools(shop)
    for pool in POOLS:
        services.start_worker(pool)
    for flow in ("retrain", "finetune"):
        wait_for_state(services, flow, "Crashed", timeout=200)

    run_count = len(services.prefect.get_flow_runs("retrain")) + 1
    services.prefect.start_flow_run("retrain")
    flow_run = wait_for_ended_runs(services, "retrain", run_count)
    assert flow_run["state_name"] == "Completed", flow_run["state"]["message"]
    assert client.get_model_version_by_alias(MODEL_NAME, "champion").version == "1"


def test_crash_on_worker_reaches_dvc_repro(shop, services):
    configure_pools(shop, finetune=ENDLESS_TRAINING)
    with start_process(shop.root, "dvc", "repro", **services.environment) as dvc:
        wait_for_state(services, "finetune", "Running")
        max(get_worker_processes("gpu"), key=psutil.Process.create_time).kill()
        assert "error: finetune on the pool 'gpu': Crashed" in dvc.communicate(timeout=200)[0]
    assert dvc.returncode


def test_no_secret_reaches_files_logs_or_runs(shop, services, client, tmp_path):
    run_id = client.get_model_version_by_alias(MODEL_NAME, "champion").run_id
    client.download_artifacts(run_id, "", tmp_path)
    directories = (shop.root, services.log_directory, tmp_path)
    contents = [content for directory in directories for content in read_files(directory).values()]
    records = [services.prefect.query(kind) for kind in ("flow_runs", "deployments", "logs")]
    contents.append(repr([records, client.get_run(run_id).to_dictionary()]).encode())
    for secret in (services.password, services.prefect_password, services.s3_key):
        assert not any(secret.encode() in content for content in contents)

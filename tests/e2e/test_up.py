"""`hffsl up`, with a real Prefect server, real workers and the real schedule. Ordered scenario."""

import json
import re
import shutil
import signal
import stat
from contextlib import chdir, suppress

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect
from ruamel.yaml import YAML

import hffsl
from hffsl.workspace.paths import Workspace
from tests.support.commands import (
    REPOSITORY,
    filter_live_processes,
    get_listening_addresses,
    invoke_cli,
    run_command,
)
from tests.support.images import write_class
from tests.support.pipelines import MODEL_NAME, configure_workspace, reproduce
from tests.support.prefect_api import PrefectApi
from tests.support.running_command import RunningCommand, get_origin, start_command
from tests.support.workspaces import DEGRADED_PARAMS, copy_workspace

pytestmark = pytest.mark.servers

EVERY_MINUTE = {"cron": "* * * * *", "watch": False}
NEVER = {"cron": "0 0 29 2 *", "watch": False}
NEW_CLASSES = ["<b>added", "newer"]
PRINT_PASSWORD = {"command": "echo postgresql://team:hunter2@db/mlflow"}
MASKED_PASSWORD = "postgresql://team:***@db/mlflow"  # noqa: S105


class RunningServices(RunningCommand):
    def connect(self):
        self.login_urls = self.wait_for_urls()
        self.prefect_url, self.mlflow_url, _ = map(get_origin, self.login_urls)
        self.token = self.login_urls[0].params.get("token", "absent")
        self.prefect = PrefectApi(f"{self.prefect_url}/api", self.token)
        return self

    def wait_for_flow_run(self, flow, state_name):
        def get_matching_runs():
            assert not self.prefect.get_flow_runs(flow, "Crashed"), self.read_log()
            return self.prefect.get_flow_runs(flow, state_name)

        return self.wait_until(get_matching_runs)[-1]


def get_file_signatures(directory):
    return {
        file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in directory.rglob("*.png")
    }


@pytest.fixture(scope="module")
def shop(dvc_template, tmp_path_factory):
    """Version 1 is the champion, and two new classes are in data/."""
    shop = copy_workspace(dvc_template, tmp_path_factory.mktemp("up") / "my shop")
    run_command(shop.root, "dvc", "remote", "add", "--default", "backup", "../remote")
    configure_workspace(shop, schedule=NEVER)
    for label in NEW_CLASSES:
        write_class(shop.data / "novel", label)
    assert "2 new classes: <b>added, newer" in invoke_cli(shop.root, "status").stdout
    return shop


@pytest.fixture(scope="module")
def initial_signatures(shop):
    return get_file_signatures(shop.data)


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """Where the user's settings put the databases. The embedded services must leave it empty."""
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def user_environment(shop, shared_directory):
    """Points at `shared_directory` through each source of settings that the tools read."""
    url = f"sqlite+aiosqlite:///{shared_directory}"
    (shop.root / ".env").write_text(f"PREFECT_API_DATABASE_CONNECTION_URL={url}/dotenv.db\n")
    (shop.root / "prefect.toml").write_text(
        f"server.database.connection_url = '{url}/toml.db'\n"
        "results.persist_by_default = true\n"
        f"results.local_storage_path = '{shared_directory}/results'\n"
        "results.default_storage_block = 's3-bucket/team'\n"
    )
    profiles_file = shop.root.parent / "profiles.toml"
    profiles_file.write_text(
        "active = 'team'\n[profiles.team]\n"
        f"PREFECT_SERVER_DATABASE_CONNECTION_URL = '{url}/profile.db'\n"
    )
    return {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"{url}/variable.db",
        "PREFECT_PROFILES_PATH": str(profiles_file),
        "MLFLOW_REGISTRY_STORE_URI": f"sqlite:///{shared_directory}/registry.db",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }


@pytest.fixture(scope="module")
def up(shop, user_environment, initial_signatures):  # noqa: ARG001 (taken before the services start)
    log_file = shop.root.parent / "up.log"
    with start_command(shop.root, log_file, "hffsl", "up", **user_environment) as command:
        yield RunningServices(command.process, log_file).connect()


def test_new_classes_join_champion_without_pretraining(up, shop):
    up.wait_for_flow_run("retrain", "Promoted")
    with chdir(shop.root):
        assert hffsl.load().classes[36:] == NEW_CLASSES
    assert [len(up.prefect.get_flow_runs(flow)) for flow in ("pretrain", "imprint")] == [0, 1]


def test_flow_run_reports_decision_and_dataset_changes(up):
    run = up.wait_for_flow_run("retrain", "Promoted")
    assert re.search("version 2 is the champion.*; 2 new classes$", run["state"]["message"])
    [table] = up.prefect.query("artifacts", artifacts={"flow_run_id": {"any_": [run["id"]]}})
    assert json.loads(table["data"])[1] == {"class": "newer", "change": "new", "detail": "8 images"}
    up.wait_until(lambda: run["state"]["message"] in up.read_log())


def test_stages_are_subflows_of_retrain(up):
    run = up.wait_for_flow_run("retrain", "Promoted")
    subflows = up.prefect.query(
        "flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["id"]]}}
    )
    names = [subflow["name"] for subflow in sorted(subflows, key=lambda x: x["start_time"])]
    assert names == ["validate", "split", "imprint", "finetune", "evaluate", "promote"]


def test_run_without_changes_is_idle(up):
    up.prefect.start_flow_run("retrain")
    run = up.wait_for_flow_run("retrain", "Idle")
    assert "version 2 is the champion" in run["state"]["message"]
    assert len(up.prefect.get_flow_runs("promote")) == 1


@pytest.mark.usefixtures("up")
def test_retraining_changes_neither_data_nor_git_branch(shop, initial_signatures):
    assert get_file_signatures(shop.data) == initial_signatures
    assert run_command(shop.root, "git", "rev-list", "--count", "HEAD").strip() == "2"


def test_data_of_version_is_restored_from_remote(up, shop, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", up.token)
    client = MlflowClient(up.mlflow_url)
    run_id = client.get_model_version(MODEL_NAME, "2").run_id
    files = client.download_artifacts(run_id, "dvc", tmp_path)
    clone = Workspace(tmp_path / "clone")
    run_command(shop.root, "git", "clone", "--quiet", ".", clone.root)
    shutil.copytree(files, clone.root, dirs_exist_ok=True)
    shutil.copy(shop.root / ".dvc/config", clone.root / ".dvc/config")
    run_command(clone.root, "dvc", "remote", "modify", "backup", "url", shop.root.parent / "remote")
    run_command(clone.root, "dvc", "pull", "data.dvc")
    assert len(get_file_signatures(clone.data)) == 41 * 8
    assert NEVER["cron"] in clone.params_file.read_text()
    assert clone.lock_file.exists()


def test_servers_ignore_settings_for_shared_services(up, shop, shared_directory):
    assert up.prefect.query("deployments")
    assert list(shared_directory.iterdir()) == []
    assert (shop.prefect_home / "prefect.db").exists()


def test_flow_run_command_executes_only_with_token(up, shop, tmp_path):
    path = up.prefect.create_deployment("command", "cpu")
    body = {"job_variables": {"command": f"touch {tmp_path}/marker"}}
    authorized = {"Authorization": f"Bearer {up.token}"}
    responses = [
        httpx.post(f"{up.prefect_url}/api/{path}", json=body, headers=headers, trust_env=False)
        for headers in (
            {},
            {"Authorization": "Bearer wrong"},
            authorized | {"Host": "example.org"},
            authorized | {"Origin": "https://example.org"},
        )
    ]
    assert [response.status_code for response in responses] == [401, 401, 403, 403]
    up.prefect.post(path, job_variables=PRINT_PASSWORD)
    worker_log = shop.prefect_home / "logs/cpu-worker.log"
    up.wait_until(lambda: "@db/mlflow" in worker_log.read_text())
    assert len(up.prefect.query("flow_runs", flows={"name": {"any_": ["command"]}})) == 1
    assert not (tmp_path / "marker").exists()


@pytest.mark.usefixtures("up")
def test_service_log_masks_password(shop):
    assert MASKED_PASSWORD in (shop.prefect_home / "logs/cpu-worker.log").read_text()


def test_worker_command_masks_password_and_ends_after_sigkill(up, tmp_path):
    environment = {
        "PREFECT_API_URL": f"{up.prefect_url}/api",
        "PREFECT_API_AUTH_STRING": up.token,
        "PREFECT_CLIENT_CUSTOM_HEADERS": json.dumps({"Authorization": f"Bearer {up.token}"}),
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }
    command = ("hffsl", "worker", "extra")
    with start_command(tmp_path, tmp_path / "log", *command, **environment) as worker:
        worker.wait_until(lambda: len(up.prefect.query("work_pools")) == 3)
        path = up.prefect.create_deployment("extra", "extra")
        up.prefect.post(path, job_variables=PRINT_PASSWORD)
        worker.wait_until(lambda: "@db/mlflow" in worker.read_log())
        assert MASKED_PASSWORD in worker.read_log()
        worker.assert_sigkill_ends_descendants()


def test_printed_urls_open_each_ui_and_bare_addresses_do_not(up, browser):
    # Not a flow run: Prefect's dashboard omits those of the current minute.
    selectors = ("a[href$='/work-pool/gpu']", f"text={MODEL_NAME}", "a:text('MLflow')")
    for login_url, selector in zip(up.login_urls, selectors, strict=True):
        page = browser.new_page()  # Each page has its own cookies.
        assert page.goto(get_origin(login_url)).status == 401
        page.goto(str(login_url))
        expect(page.locator(selector).first).to_be_visible(timeout=60_000)
        assert up.token not in page.url
        assert up.token not in page.evaluate("document.cookie")
        page.close()


def test_token_is_only_in_owner_readable_file(up, shop):
    files = [file for file in shop.root.rglob("*") if file.is_file()]
    token_file = shop.prefect_home / "token"
    assert [file for file in files if up.token.encode() in file.read_bytes()] == [token_file]
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert run_command(shop.root, "git", "check-ignore", token_file)
    for process in filter_live_processes(up.get_descendants()):
        with suppress(psutil.NoSuchProcess):
            assert up.token not in " ".join(process.cmdline())


def test_compose_serving_command_loads_champion_from_mlflow(up, shop, tmp_path):
    service = YAML().load(REPOSITORY / "compose.yaml")["services"]["serving"]
    command = [part.replace("$$", "$").replace("8000", "0") for part in service["command"]]
    log_file = tmp_path / "log"
    with start_command(shop.root, log_file, *command, MLFLOW_TRACKING_URI=up.mlflow_url) as server:
        health_url = f"{get_origin(server.wait_for_urls()[0])}/health"
        assert httpx.get(health_url, trust_env=False, timeout=60).is_success


def test_servers_listen_on_loopback_and_start_once(up, shop):
    assert {address.ip for address in get_listening_addresses(up.get_descendants())} == {
        "127.0.0.1"
    }
    result = invoke_cli(shop.root, "up", succeeds=False)
    assert "running in this workspace already" in result.stderr


def test_manual_run_uses_running_server_and_reports_failed_stage(up, shop, user_environment):
    corrupt_class = shop.data / "novel/corrupt"
    corrupt_class.mkdir()
    for index in range(60):
        (corrupt_class / f"{index}.png").touch()
    output = run_command(shop.root, "hffsl", "run", succeeds=False, **user_environment)
    shutil.rmtree(corrupt_class)
    assert re.search(r"error: 60 of \d+ images would be rejected", output)
    assert up.prefect.get_flow_runs("validate", "Failed")
    assert "shop version 2," in invoke_cli(shop.root, "status").stdout


def test_data_change_starts_run_without_schedule(up, shop):
    run_count = len(up.prefect.get_flow_runs("retrain"))
    (shop.data / "notes.txt").write_text("Not an image, so there is no new version.")
    configure_workspace(shop, schedule=NEVER | {"watch": True})
    up.wait_until(lambda: "unchanged: version 2 is the champion" in up.read_log())
    assert len(up.prefect.get_flow_runs("retrain")) == run_count + 1


def test_invalid_schedule_edit_is_reported(up, shop):
    configure_workspace(shop, schedule=NEVER | {"cron": "0 0 31 2 *"})
    up.wait_until(lambda: "unchanged: params.yaml: schedule.cron is '0 0 31 2 *'" in up.read_log())


def test_edited_schedule_starts_run_that_fails_on_blocked_candidate(up, shop):
    configure_workspace(shop, schedule=NEVER, **DEGRADED_PARAMS)
    reproduce(shop, "evaluate")
    configure_workspace(shop, schedule=EVERY_MINUTE, **DEGRADED_PARAMS)
    run = up.wait_for_flow_run("retrain", "Blocked")
    assert run["auto_scheduled"]
    assert run["state_type"] == "FAILED"
    assert "version 3 is the challenger (base top-1" in run["state"]["message"]
    assert up.prefect.get_flow_runs("promote", "Blocked")


def test_sigterm_during_run_leaves_no_process(up, shop):
    write_class(shop.data, "last")
    with shop.get_lock("registry"):  # Otherwise each stage may end between two polls.
        up.prefect.start_flow_run("retrain")
        up.wait_for_flow_run("promote", "Running")
        descendants = up.get_descendants()
        up.process.send_signal(signal.SIGTERM)
        assert up.process.wait() == 0
    assert len(descendants) >= 6
    assert filter_live_processes(descendants) == []
    assert "Traceback" not in up.read_log()

"""A running `retrain`, and the stage that it waits for, survive a restart of the Prefect server."""

import secrets
import time
from contextlib import ExitStack, contextmanager

import pytest

from hffsl.pipeline.locks import find_running_stage
from hffsl.utils.environment import LOOPBACK, build_tool_command
from tests.support.commands import run_command, start_process, wait_until
from tests.support.pipelines import configure_workspace, init_workspace, reproduce
from tests.support.ports import find_free_ports, is_listening
from tests.support.prefect_api import PrefectApi
from tests.support.remote_services import start_postgresql

pytestmark = pytest.mark.team


@contextmanager
def start_server(directory, port, database):
    """Kill the server on exit, which drops everything that it keeps in memory."""
    command = build_tool_command("prefect", "server", "start", "--port", str(port), "--no-ui")
    url = f"postgresql+asyncpg://{database}/prefect"
    with (
        (directory / "server.log").open("a") as log,
        start_process(
            directory, *command, stdout=log, PREFECT_SERVER_DATABASE_CONNECTION_URL=url
        ) as server,
    ):
        wait_until(lambda: is_listening(port) or server.poll() is not None)
        yield
    wait_until(lambda: not is_listening(port))


def test_retrain_and_stage_survive_server_restart(tmp_path):
    workspace = init_workspace(tmp_path / "shop")
    pools = {"cpu_pool": "cpu", "gpu_pool": "cpu"}
    configure_workspace(workspace, workers=pools, schedule={"cron": "0 0 29 2 *"})
    reproduce(workspace)  # Only `preflight` and `promote` are left to run.
    database_port, port = find_free_ports(2)
    environment = {
        "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
        "PREFECT_WORKER_QUERY_SECONDS": "3",
        # Any restart now outlasts the client's retries, as one of over a minute does by default.
        "PREFECT_CLIENT_MAX_RETRIES": "1",
    }
    prefect = PrefectApi(environment["PREFECT_API_URL"])

    with ExitStack() as stack:
        database = stack.enter_context(start_postgresql(database_port, secrets.token_hex(8)))
        log = stack.enter_context((tmp_path / "worker.log").open("w"))
        # While this is locked, `promote` blocks with its stage lock held.
        registry_lock = workspace.get_lock("registry")
        stack.enter_context(registry_lock)
        with start_server(tmp_path, port, database):
            command = ("hffsl", "worker", "cpu")
            stack.enter_context(start_process(tmp_path, *command, stdout=log, **environment))
            wait_until(lambda: prefect.query("work_pools"))
            run_command(workspace.root, "hffsl", "deploy", **environment)
            [stage_run] = wait_until(
                lambda: prefect.get_flow_runs("promote", "Running"), interval=1
            )
            [retrain_run] = prefect.get_flow_runs("retrain", "Running")
            # After taking its lock, the flow queries the server once more, which must finish.
            wait_until(lambda: find_running_stage(workspace) == "promote")
            time.sleep(10)

        with start_server(tmp_path, port, database):
            # The heartbeat automation does this after an outage of 90 s.
            [automation] = prefect.query("automations")
            crashed = {"type": "CRASHED", "message": automation["actions"][0]["message"]}
            for flow_run in (stage_run, retrain_run):
                prefect.post(f"flow_runs/{flow_run['id']}/set_state", state=crashed)

            prefect.start_flow_run("retrain", scheduled=True)
            [overlapping_run] = wait_until(lambda: prefect.get_flow_runs("retrain", "Idle"), 120, 1)
            assert overlapping_run["state"]["message"] == "idle: another run is in progress"
            registry_lock.release()

            wait_until(lambda: not prefect.get_flow_runs("retrain", "Crashed"), 120, 1)
            state = prefect.get_flow_runs("retrain")[0]["state"]
            assert state["type"] == "COMPLETED", state["message"]
            [stage_run] = prefect.get_flow_runs("promote")
            assert stage_run["state_type"] == "COMPLETED"

    # A lost lease terminates its run only at the next renewal, up to 225 s later.
    assert retrain_run["state"]["state_details"]["deployment_concurrency_lease_id"] is None

"""`hffsl up`, `hffsl ui` and `hffsl run`: the commands that start a workspace's servers."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from uuid import UUID

import typer
from filelock import Timeout

from hffsl.cli.stage_client import run_shared_server
from hffsl.config.io import read_model_name, read_params
from hffsl.config.schema import Params
from hffsl.errors import HffslError, mask_secrets
from hffsl.orchestration.services import embedded_prefect, server
from hffsl.orchestration.services.access import ensure_token, get_login_url, get_token_file
from hffsl.orchestration.services.embedded_prefect import start_prefect
from hffsl.orchestration.services.group import Services, exit_on_stop_signal, get_worker_command
from hffsl.orchestration.services.server import wait_for_server
from hffsl.pipeline.locks import acquire_run_lock
from hffsl.pipeline.runner import run_stage
from hffsl.review.server import LINK_VARIABLES, REVIEW_PORT
from hffsl.tracking.local_store import get_configured_uri, get_tracking_uri, relocate_store
from hffsl.utils.environment import DISABLE_POOLS_VARIABLE, LOOPBACK
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace

MLFLOW_PORT = 5000
POLL_SECONDS = 2
FLUSH_TIMEOUT_SECONDS = 10
# By default, a run waits up to 10 seconds for its worker.
WORKER_SETTINGS = {"PREFECT_WORKER_QUERY_SECONDS": "1"}


def run_services(
    workspace: Workspace, prefect_port: int | None, mlflow_port: int | None, review_port: int | None
) -> None:
    """Run the servers and workers of `workspace` until a stop signal.

    A port that is None becomes the server's default port, or any free one if that is in use.
    """
    params = read_params(workspace.params_file)
    prefect_server = embedded_prefect.start_prefect(workspace, "prefect", prefect_port)
    with _acquire_up_lock(workspace), prefect_server as (services, port), ExitStack() as stack:
        from hffsl.cli.monitor import Monitor
        from hffsl.flows.deployments import build_schedule

        build_schedule(params)
        stack.enter_context(run_shared_server(workspace))
        typer.echo("Starting Prefect and MLflow")
        if _uses_tracking_server():
            mlflow_address = mask_secrets(get_tracking_uri(workspace)).rstrip("/")
            mlflow_url = f"{mlflow_address}/{_get_runs_fragment(workspace)}"
        else:
            mlflow_url = _start_mlflow(services, workspace, mlflow_port)
        urls = {"Prefect": get_login_url(workspace, port), "MLflow": mlflow_url}
        urls["Review"] = _start_review(services, workspace, review_port, urls)
        server.wait_for_server(services, "prefect", port)
        deployment_id = _start_workers(services, workspace, params)
        monitor = Monitor(services, workspace, params, deployment_id)
        write_atomic(_get_address_file(workspace), f"http://{LOOPBACK}:{port}")
        typer.echo("\n".join(f"{name:<9} {url}" for name, url in urls.items()))
        typer.echo(f"Schedule  {params.schedule.cron}")
        typer.echo("Copy class directories into data/novel/. Ctrl-C stops everything.")
        monitor.run()


def serve_mlflow(workspace: Workspace, port: int | None) -> None:
    """Serve the MLflow UI of `workspace` on `port`, or on a default port, until a stop signal."""
    if _uses_tracking_server():
        raise HffslError("MLFLOW_TRACKING_URI names a server, which has its own UI")
    exit_on_stop_signal()
    with closing(Services(workspace.root, workspace.prefect_home / "logs" / "ui")) as services:
        typer.echo("Starting MLflow")
        url = _start_mlflow(services, workspace, port)
        typer.echo(f"MLflow    {url}\nCtrl-C stops it.")
        while True:
            services.check_running()
            time.sleep(POLL_SECONDS)


def join_running_prefect(workspace: Workspace) -> bool:
    """If `hffsl up` is running or starting, become a client of its server and return True."""
    while True:
        with suppress(Timeout), workspace.get_lock("up").acquire(blocking=False):
            return False
        with suppress(FileNotFoundError):
            address = _get_address_file(workspace).read_text()
            token = get_token_file(workspace).read_text().strip()
            embedded_prefect.configure_client(workspace, address, token)
            embedded_prefect.reload_client_settings(workspace)
            return True
        time.sleep(0.25)


@contextmanager
def _acquire_up_lock(workspace: Workspace) -> Iterator[None]:
    try:
        acquired_lock = workspace.get_lock("up").acquire(timeout=1)
    except Timeout as error:
        raise HffslError("`hffsl up` is running in this workspace already") from error
    with acquired_lock:
        _get_address_file(workspace).unlink(missing_ok=True)
        exit_on_stop_signal()
        yield


def _get_address_file(workspace: Workspace) -> Path:
    """Return the file that `hffsl up` writes once its server and workers accept runs."""
    return workspace.prefect_home / "address"


def _start_review(
    services: Services, workspace: Workspace, requested_port: int | None, links: dict[str, str]
) -> str:
    """Start the review app with `links`, whose tokens its cookie replaces. Return its login URL."""
    environment = {
        LINK_VARIABLES[name]: re.sub(r"\?token=\w+", "", url) for name, url in links.items()
    }
    with server.open_listener(requested_port, REVIEW_PORT) as listener:
        command = [sys.executable, "-P", "-m", "hffsl.review.server", str(listener.fileno())]
        services.start("review", command, environment, pass_fds=[listener.fileno()])
        return get_login_url(workspace, listener.getsockname()[1])


def _start_mlflow(services: Services, workspace: Workspace, requested_port: int | None) -> str:
    """Start the MLflow server, and return the login URL of the model's runs."""
    fragment = _get_runs_fragment(workspace)  # Creates the store before the server opens it.
    relocate_store(workspace)
    environment = {server.STORE_VARIABLE: get_tracking_uri(workspace)}
    environment[server.TOKEN_VARIABLE] = ensure_token(workspace)
    with server.open_listener(requested_port, MLFLOW_PORT) as listener:
        port = listener.getsockname()[1]
        server.start_server(services, "mlflow", listener, environment, workspace.root)
    server.wait_for_server(services, "mlflow", port)
    return get_login_url(workspace, port) + fragment


def _start_workers(services: Services, workspace: Workspace, params: Params) -> UUID:
    """Start the workers, deploy the flows, and return the deployment ID of `retrain`."""
    from hffsl.flows import deployments
    from hffsl.orchestration.heartbeat import crash_unfinished_runs

    crash_unfinished_runs()
    deployments.delete_other_deployments(params)
    pools = set(deployments.get_pools_by_flow(params).values())
    for pool in pools:
        services.start(f"{pool}-worker", get_worker_command(pool), WORKER_SETTINGS | os.environ)
    services.wait_until_ready(f"{pool}-worker", lambda: deployments.list_work_pools() >= pools)
    return deployments.deploy_flows(workspace, params)


def _uses_tracking_server() -> bool:
    return (get_configured_uri() or "").startswith("http")


def _get_runs_fragment(workspace: Workspace) -> str:
    from hffsl.tracking.client import get_runs_page_fragment

    return get_runs_page_fragment(workspace, read_model_name(workspace.params_file))


def run_retrain_flow(workspace: Workspace) -> None:
    """Run the retrain flow on `workspace` in this process. Raise HffslError if it fails."""
    with acquire_run_lock(workspace):
        run_stage("preflight", workspace)  # Reports invalid input before a server is started.
    typer.echo("Starting the retrain flow")
    with _connect_to_prefect(workspace):
        from hffsl.flows.retrain import retrain
        from hffsl.orchestration.states import run_flow

        run_flow(retrain, workspace)


@contextmanager
def _connect_to_prefect(workspace: Workspace) -> Iterator[None]:
    """Use the server of `hffsl up`, else a configured one, else a temporary one."""
    if join_running_prefect(workspace) or _has_configured_server():
        with run_shared_server(workspace):
            yield
        return
    with start_prefect(workspace, "temporary-prefect") as (services, port):
        os.environ[DISABLE_POOLS_VARIABLE] = "1"
        with run_shared_server(workspace):
            # This takes seconds, in parallel with the server's start.
            import_module("hffsl.flows.retrain")
            wait_for_server(services, "temporary-prefect", port)
            try:
                yield
            finally:
                _flush_prefect_queues()


def _has_configured_server() -> bool:
    from prefect.settings import Settings

    return bool(Settings().api.url)


def _flush_prefect_queues() -> None:
    """Prefect would send the remaining logs and events at exit, after the server has stopped."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=FLUSH_TIMEOUT_SECONDS)
    EventsWorker.drain_all(timeout=FLUSH_TIMEOUT_SECONDS)

"""Submits a stage to a work pool, and waits for its result."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from filelock import FileLock, Timeout
from prefect import State
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, WorkPoolStatus
from prefect.context import SyncClientContext
from prefect.states import Cancelling

from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.orchestration import heartbeat, outages
from hffsl.orchestration.states import get_state_message, wrap_prefect_errors
from hffsl.orchestration.subflows import create_parent_task_run
from hffsl.pipeline.locks import issue_dispatch_token
from hffsl.workspace.paths import Workspace

POLL_SECONDS = 0.5
# Long enough for a pool's only worker to be restarted.
NO_WORKER_TIMEOUT_SECONDS = 60
# A worker polls less often during an outage, and so reconnects some time after it.
RECONNECT_SECONDS = 180
# Between the release of the stage lock and the stage's report of its final state.
REPORT_SECONDS = 10
# A run crashes without starting if the server is down at its process's first request.
MAX_START_ATTEMPTS = 3
# `dvc exp run` sets them for a stage. Addresses and secrets come from the worker's own environment.
FORWARDED_VARIABLES = ("DVC_EXP_NAME", "DVC_ROOT")


def dispatch_stage(
    stage_name: str, pool: str, workspace: Workspace, params: Params, deploy: Callable[[], UUID]
) -> str:
    """Run the stage `stage_name` of `workspace` on `pool`, and return its result message.

    `deploy` creates the stage's deployment and returns its ID. It is called once the server is
    reachable. The run is cancelled after `params.workers.timeout_minutes`.
    """
    outages.wait_for_known_server(workspace)
    with (
        wrap_prefect_errors(),
        # Shared by the calls below, since only a client that has connected retries on errors.
        SyncClientContext.get_or_create() as context,
        issue_dispatch_token(workspace, stage_name) as dispatch_token,
    ):
        client = context.client
        heartbeat.ensure_heartbeat_automation()
        deployment_id = deploy()
        environment = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
        for _ in range(MAX_START_ATTEMPTS):
            parent_id = create_parent_task_run(client, stage_name)
            run = client.create_flow_run_from_deployment(
                deployment_id,
                name=stage_name if parent_id else None,
                parent_task_run_id=parent_id,
                parameters={"workspace": str(workspace.root), "ticket": dispatch_token},
                job_variables={"env": heartbeat.JOB_ENVIRONMENT | environment},
            )
            try:
                run, state = _wait_for_final_state(client, run.id, pool, workspace, params)
            except (HffslError, KeyboardInterrupt) as error:  # Nothing would monitor the run.
                with outages.disable_client_retries(), suppress(httpx.HTTPError):
                    client.set_flow_run_state(run.id, Cancelling(message=str(error) or None))
                raise
            if run.start_time or not state.is_crashed():
                break
    if state.is_crashed() or state.is_cancelled():
        raise HffslError(f"{stage_name} on the pool {pool!r}: {state.name}: {state.message}")
    return get_state_message(state)


def _wait_for_final_state(
    client: SyncPrefectClient, run_id: UUID, pool: str, workspace: Workspace, params: Params
) -> tuple[FlowRun, State[Any]]:
    minutes = params.workers.timeout_minutes
    started_at = worker_seen_at = alive_at = time.monotonic()
    while True:
        try:
            run, has_worker = _poll_run(client, run_id, pool)
        except httpx.HTTPError as error:
            if not (outages.is_outage(error) and outages.wait_until_reachable()):
                raise
            alive_at = time.monotonic()
            worker_seen_at = alive_at + RECONNECT_SECONDS
        else:
            state, now = run.state, time.monotonic()
            # Heartbeats are also missed while the server is down. A stage that is still alive
            # holds the lock, and replaces the Crashed state with its result.
            is_timeout = state is not None and state.message == heartbeat.HEARTBEAT_TIMEOUT_MESSAGE
            if is_timeout and _is_stage_running(workspace):
                alive_at = now
            if state and state.is_final() and (not is_timeout or now - alive_at > REPORT_SECONDS):
                return run, state
            if has_worker:
                worker_seen_at = max(worker_seen_at, now)
        if time.monotonic() - worker_seen_at > NO_WORKER_TIMEOUT_SECONDS:
            raise HffslError(f"the pool {pool!r} is paused or has no worker: see `hffsl worker`")
        if time.monotonic() - started_at > 60 * minutes:
            cause = f"workers.timeout_minutes is {minutes:g}"
            raise HffslError(f"timed out on the pool {pool!r}: {cause}")
        time.sleep(POLL_SECONDS)


def _poll_run(client: SyncPrefectClient, run_id: UUID, pool: str) -> tuple[FlowRun, bool]:
    """Return the run, and whether a worker has it or can take it."""
    with outages.disable_client_retries():  # They would hide an outage from the caller.
        run = client.read_flow_run(run_id)
        is_queued = run.state and run.state.is_scheduled()
        return run, not is_queued or client.read_work_pool(pool).status == WorkPoolStatus.READY


def _is_stage_running(workspace: Workspace) -> bool:
    with suppress(Timeout), FileLock(workspace.stage_lock, blocking=False):
        return False
    return True

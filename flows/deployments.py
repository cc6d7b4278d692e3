"""The flows as deployments on work pools, the schedule of `retrain`, and its runs' messages."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType
from tzlocal import get_localzone_name

from hffsl.config.schema import Params
from hffsl.errors import HffslError, wrap_errors
from hffsl.flows.retrain import retrain
from hffsl.flows.stages import STAGE_FLOWS
from hffsl.orchestration import heartbeat
from hffsl.orchestration.states import STATE_NAMES, WorkspaceFlow
from hffsl.pipeline.spec import STAGES
from hffsl.tracking.outcome import Outcome
from hffsl.workspace.paths import Workspace

# One run retrains, and a second either finds the workspace locked or marks an orphaned run as
# crashed. The limit prevents the runs that were queued without a worker from all starting at once.
MAX_RETRAIN_RUNS = 2


def list_work_pools() -> set[str]:
    """Return the names of the server's work pools."""
    with get_client(sync_client=True) as client:
        return {pool.name for pool in client.read_work_pools()}


def deploy_stage(stage_name: str, pool: str, workspace: Workspace, params: Params) -> UUID:
    """Deploy the flow of `stage_name` on `pool`, and return the deployment's ID."""
    parameters = {"workspace": str(workspace.home)}
    return deploy_flow(STAGE_FLOWS[stage_name], pool, params, parameters=parameters)


def deploy_flow(flow: WorkspaceFlow, pool: str, params: Params, **options: Any) -> UUID:  # noqa: ANN401
    """Deploy `flow` on `pool` with `options` for `Flow.to_deployment`. Return the deployment ID."""
    if pool not in list_work_pools():
        raise HffslError(f"Prefect has no work pool {pool!r}: `hffsl worker` creates it")
    deployment: Any = flow.to_deployment(
        params.promote.model_name,
        tags=[heartbeat.DEPLOYMENT_TAG],
        work_pool_name=pool,
        # The flows are installed with hffsl, so a worker has no code to fetch.
        entrypoint_type=EntrypointType.MODULE_PATH,
        job_variables={"command": "python -m prefect.engine", "env": heartbeat.JOB_ENVIRONMENT},
        **options,
    )
    deployment_id: UUID = deployment.apply()
    return deployment_id


def build_schedule(params: Params) -> Schedule:
    """Return the schedule of `params.schedule.cron`, validated without contacting a server."""
    from prefect.server.schemas.schedules import CronSchedule  # It takes a second to import.

    cron, timezone = params.schedule.cron, get_localzone_name()
    description = f"params.yaml: schedule.cron is {cron!r}, not a cron line such as '0 3 * * *'"
    with wrap_errors(description, ValueError):
        schedule = Cron(cron, timezone=timezone, slug="cron")
        # `Cron` alone accepts a date that never occurs, such as February 31.
        asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(n=1))
    return schedule


def get_pools_by_flow(params: Params) -> dict[str, str]:
    """Return the work pool of each flow: the one in `params.workers`, or else `gpu` or `cpu`."""
    return {
        name: stage.get_work_pool(params) or ("gpu" if stage.uses_gpu else "cpu")
        for name, stage in STAGES.items()
    } | {retrain.name: params.workers.cpu_pool or "cpu"}


def deploy_flows(workspace: Workspace, params: Params) -> UUID:
    """Deploy every flow, start a first run of `retrain`, and return the ID of its deployment."""
    build_schedule(params)  # An invalid schedule must leave the server unchanged.
    heartbeat.ensure_heartbeat_automation()
    pools = get_pools_by_flow(params)
    for stage_name in STAGES:
        deploy_stage(stage_name, pools[stage_name], workspace, params)
    deployment_id = schedule_retraining(workspace, params)
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(deployment_id)
    return deployment_id


def request_retraining(deployment_id: UUID) -> bool:
    """Start a run of `retrain`, unless one is active, or its deployment is paused or deleted.

    Return whether a run was started.
    """
    states = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}
    run_filter = FlowRunFilter.model_validate(
        {"state": states, "expected_start_time": {"before_": datetime.now(UTC)}}
    )
    flow_filter = FlowFilter.model_validate({"name": {"any_": [retrain.name]}})
    with get_client(sync_client=True) as client:
        if client.read_flow_runs(flow_filter=flow_filter, flow_run_filter=run_filter, limit=1):
            return False
        try:
            deployment = client.read_deployment(deployment_id)
        except ObjectNotFound:
            return False
        if deployment.paused or not all(schedule.active for schedule in deployment.schedules):
            return False
        client.create_flow_run_from_deployment(deployment_id)
    return True


def schedule_retraining(workspace: Workspace, params: Params) -> UUID:
    """Deploy `retrain` on a dedicated work queue, and return the deployment's ID.

    The deployment has no concurrency limit, because the server keeps its leases in memory, and a
    run whose lease is lost in a restart is terminated. The workspace's lock prevents overlaps.
    """
    pool = get_pools_by_flow(params)[retrain.name]
    queue_name = f"retrain-{params.promote.model_name}"
    parameters = {"workspace": str(workspace.root), "scheduled": True}
    options = {"parameters": parameters, "concurrency_limit": None, "work_queue_name": queue_name}
    deployment_id = deploy_flow(retrain, pool, params, schedule=build_schedule(params), **options)
    with get_client(sync_client=True) as client:
        queue = client.read_work_queue_by_name(queue_name, pool)
        client.update_work_queue(queue.id, concurrency_limit=MAX_RETRAIN_RUNS)
    return deployment_id


def delete_other_deployments(params: Params) -> None:
    """Delete the deployments of other model names, or a renamed model would keep its schedule.

    Call it only on the workspace's embedded server.
    """
    with get_client(sync_client=True) as client:
        for deployment in client.read_deployments():
            if (
                heartbeat.DEPLOYMENT_TAG in deployment.tags
                and deployment.name != params.promote.model_name
            ):
                client.delete_deployment(deployment.id)


@dataclass
class RunFeed:
    """Reads the results of the `retrain` runs that end after `since`."""

    since: datetime = field(default_factory=lambda: datetime.now(UTC))

    def read_messages(self) -> list[str]:
        """Return the messages since the last call, except those of idle and cancelled runs."""
        flow_filter = FlowFilter.model_validate({"name": {"any_": [retrain.name]}})
        run_filter = FlowRunFilter.model_validate({"end_time": {"after_": self.since}})
        with get_client(sync_client=True) as client:
            runs = client.read_flow_runs(flow_filter=flow_filter, flow_run_filter=run_filter)
        states = [run.state for run in runs if run.state and run.state.timestamp > self.since]
        states.sort(key=lambda state: state.timestamp)
        self.since = states[-1].timestamp if states else self.since
        states = [s for s in states if s.name != STATE_NAMES[Outcome.IDLE] and not s.is_cancelled()]
        return [str(state.message or state.name) for state in states]

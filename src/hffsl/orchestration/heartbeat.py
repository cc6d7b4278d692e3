"""Detection of orphaned flow runs, which Prefect would show as running after their process died."""

from datetime import timedelta

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.runtime import flow_run
from prefect.states import Crashed

from hffsl.workspace.paths import Workspace

DEPLOYMENT_TAG = "hffsl"
HEARTBEAT_SECONDS = 30
HEARTBEAT_TIMEOUT_SECONDS = 3 * HEARTBEAT_SECONDS
HEARTBEAT_TIMEOUT_MESSAGE = f"its worker has not been heard from for {HEARTBEAT_TIMEOUT_SECONDS} s"
JOB_ENVIRONMENT = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS)}
# The events after which another one must follow.
WATCHED_EVENTS = ("heartbeat", "Pending", "Submitting", "InfrastructurePending")
AUTOMATION_NAME = "hffsl: crash runs without a heartbeat"


def ensure_heartbeat_automation() -> None:
    """Make the server crash a deployed run on heartbeat timeout, to free its concurrency slot."""
    tag_id = f"prefect.tag.{DEPLOYMENT_TAG}"
    trigger = EventTrigger(
        match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
        match_related=ResourceSpecification({"prefect.resource.id": tag_id}),
        after={f"prefect.flow-run.{event}" for event in WATCHED_EVENTS},
        expect={"prefect.flow-run.*"},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        within=timedelta(seconds=HEARTBEAT_TIMEOUT_SECONDS),
    )
    action = ChangeFlowRunState(
        name=None, state=StateType.CRASHED, message=HEARTBEAT_TIMEOUT_MESSAGE, force=False
    )
    automation = AutomationCore(name=AUTOMATION_NAME, trigger=trigger, actions=[action])
    with get_client(sync_client=True) as client:
        existing_automations = client.read_automations_by_name(AUTOMATION_NAME)
        if not existing_automations:
            client.create_automation(automation)
        for existing in existing_automations:
            if getattr(existing.trigger, "after", None) != trigger.after:
                client.update_automation(existing.id, automation)


def crash_unfinished_runs() -> None:
    """Crash all unfinished runs. Call it on a new server process: their workers have exited."""
    _crash_runs(_read_runs(["PENDING", "RUNNING", "CANCELLING"]), "hffsl up was stopped")


def crash_orphaned_runs(flow_names: list[str], workspace: Workspace) -> None:
    """Crash the other running runs of `flow_names` in `workspace`.

    The caller must hold the lock that a live run of these flows would hold.
    """
    runs = _read_runs(["RUNNING"], FlowFilter.model_validate({"name": {"any_": flow_names}}))
    runs = [run for run in runs if run.parameters.get("workspace") == str(workspace.root)]
    _crash_runs([run for run in runs if str(run.id) != flow_run.id], "its process was killed")


def _read_runs(state_types: list[str], flow_filter: FlowFilter | None = None) -> list[FlowRun]:
    run_filter = FlowRunFilter.model_validate({"state": {"type": {"any_": state_types}}})
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_filter=flow_filter, flow_run_filter=run_filter)


def _crash_runs(runs: list[FlowRun], message: str) -> None:
    with get_client(sync_client=True) as client:
        for run in runs:
            client.set_flow_run_state(run.id, Crashed(message=message), force=True)

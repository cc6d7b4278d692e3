"""Conversion between a `StageResult` and the state of a Prefect flow run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prefect import Flow, State, flow_engine
from prefect.context import SyncClientContext
from prefect.states import Completed, Failed, Pending

from hffsl.errors import HffslError, mask_secrets
from hffsl.orchestration.outages import wait_for_known_server, wait_until_reachable
from hffsl.orchestration.subflows import create_parent_task_run
from hffsl.pipeline.spec import StageResult
from hffsl.tracking.outcome import Outcome
from hffsl.workspace.paths import Workspace

type WorkspaceFlow = Flow[..., Any]
"""A flow whose first parameter is the path of a workspace."""

STATE_NAMES = {outcome: outcome.capitalize() for outcome in Outcome}
# They have the state type FAILED, which the UI shows in red, because they require user action.
# A command does not treat them as errors.
NOT_PROMOTED_STATES = (STATE_NAMES[Outcome.BLOCKED], STATE_NAMES[Outcome.HELD])


def run_job(job: Callable[[], StageResult]) -> State[Any]:
    """Call `job`, and return a state named after its outcome, or Failed with its one-line error."""
    try:
        result = job()
    except (HffslError, OSError) as error:
        wait_until_reachable()
        return Failed(message=mask_secrets(str(error)))
    wait_until_reachable()  # The engine reports the state next, and retries for only a minute.
    name = STATE_NAMES[result.outcome]
    return (Failed if name in NOT_PROMOTED_STATES else Completed)(name=name, message=result.message)


def run_flow(flow: WorkspaceFlow, workspace: Workspace) -> str:
    """Run `flow` on `workspace` in this process, and return the message of its final state."""
    with wrap_prefect_errors():
        wait_for_known_server(workspace)
        with SyncClientContext.get_or_create() as context:
            parameters, client = {"workspace": str(workspace.root)}, context.client
            run = None
            if parent_id := create_parent_task_run(client, flow.name):
                run = client.create_flow_run(
                    flow, flow.name, parameters, parent_task_run_id=parent_id, state=Pending()
                )
            state: Any = flow_engine.run_flow(flow, run, parameters, return_type="state")
    return get_state_message(state)


def get_state_message(state: State[Any]) -> str:
    """Return the message of the final `state`, or raise it as HffslError if the run failed."""
    if not state.is_completed() and state.name not in NOT_PROMOTED_STATES:
        raise HffslError(state.message)
    return state.message or ""


@contextmanager
def wrap_prefect_errors() -> Iterator[None]:
    """Convert the errors of Prefect's client to a one-line HffslError."""
    try:
        yield
    except (RuntimeError, httpx.HTTPError) as error:
        cause = str(error).partition("\n")[0]
        raise HffslError(f"Prefect: {cause}; check PREFECT_API_URL") from None

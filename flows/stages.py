"""A flow for each stage, importable as `hffsl.flows.stages.NAME`.

Each takes `workspace`, the path of a workspace, and `ticket`, the dispatch token of a `dvc repro`
that waits for the result.
"""

from contextlib import chdir
from typing import Any

from prefect import State, flow

from hffsl.orchestration.heartbeat import crash_orphaned_runs
from hffsl.orchestration.states import WorkspaceFlow, run_job
from hffsl.pipeline.locks import acquire_stage_lock, open_workspace, verify_dispatch_token
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.spec import STAGES, StageResult
from hffsl.utils.environment import apply_environment_defaults, configure_allocator


def _create_stage_flow(stage_name: str) -> WorkspaceFlow:
    def run_stage_flow(workspace: str, ticket: str | None = None) -> State[Any]:
        apply_environment_defaults()
        return run_job(lambda: _run_locked_stage(stage_name, workspace, ticket))

    # Prefect derives the flow's name and its entry point, MODULE.NAME, from the function's name.
    run_stage_flow.__name__ = run_stage_flow.__qualname__ = stage_name
    return flow(description=STAGES[stage_name].description)(run_stage_flow)


def _run_locked_stage(stage_name: str, root: str, dispatch_token: str | None) -> StageResult:
    workspace = open_workspace(root)
    with acquire_stage_lock(workspace, stage_name), chdir(root):
        if dispatch_token:
            verify_dispatch_token(workspace, stage_name, dispatch_token)
        crash_orphaned_runs([*STAGES], workspace)
        configure_allocator()
        return run_stage(stage_name, workspace)


STAGE_FLOWS = {name: _create_stage_flow(name) for name in STAGES}
# A worker loads an entry point as an attribute of this module.
globals().update(STAGE_FLOWS)

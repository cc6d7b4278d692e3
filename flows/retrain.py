"""The flow that brings a workspace's champion up to date."""

import sys
from contextlib import chdir
from functools import partial
from typing import Any

from prefect import State, flow, get_client, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run

from hffsl.data.diff import ClassChange
from hffsl.errors import mask_secrets
from hffsl.orchestration.dvc_runner import DvcRunner
from hffsl.orchestration.heartbeat import crash_orphaned_runs
from hffsl.orchestration.retraining import RetrainingRun
from hffsl.orchestration.states import run_job
from hffsl.orchestration.subflows import PARENT_RUN_VARIABLE
from hffsl.pipeline.locks import open_workspace
from hffsl.pipeline.spec import StageResult
from hffsl.utils.environment import apply_environment_defaults
from hffsl.utils.text import escape_controls


@flow
def retrain(workspace: str, scheduled: bool = False) -> State[Any]:
    """Wait until data/ is stable, run `dvc repro`, then `dvc push` to any remote.

    Args:
        workspace: Path of the workspace.
        scheduled: End immediately if the inputs are unchanged, and log DVC's output to Prefect.
    """
    apply_environment_defaults()

    def log_line(line: str) -> None:
        line = mask_secrets(line)
        get_run_logger().info(escape_controls(line))
        if not scheduled:
            sys.stderr.write(f"{line}\n")

    def run_retraining() -> StageResult:
        local_workspace = open_workspace(workspace)
        # A stage checks only this variable, and the URL may come from a Prefect profile.
        environment = {"PREFECT_API_URL": str(get_client(sync_client=True).api_url)}
        environment[PARENT_RUN_VARIABLE] = str(flow_run.id)
        dvc = DvcRunner(local_workspace, environment, log_line if scheduled else None)
        on_start = partial(crash_orphaned_runs, [retrain.name], local_workspace)
        retraining = RetrainingRun(local_workspace, dvc, log_line, _publish_changes, on_start)
        with chdir(workspace):
            return retraining.run_if_stale() if scheduled else retraining.run()

    return run_job(run_retraining)


def _publish_changes(changes: list[ClassChange]) -> None:
    rows = [{"class": label, "change": kind, "detail": detail} for label, kind, detail in changes]
    create_table_artifact(rows, key="arrivals", description="Class changes in data/")

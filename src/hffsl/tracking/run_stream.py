"""Writes to the pipeline's MLflow run before the promote stage completes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import pandas as pd

from hffsl.config.schema import Params
from hffsl.errors import mask_secrets
from hffsl.tracking.changes import find_changes
from hffsl.tracking.client import open_client
from hffsl.tracking.experiment import DESCRIPTION_TAG, HEARTBEAT_TAG, Experiment, Point, list_points
from hffsl.tracking.registry import Registry
from hffsl.tracking.run_state import get_time_ms
from hffsl.utils.text import format_code
from hffsl.workspace.paths import Workspace

HEARTBEAT_MS = 10_000
INITIAL_NAME = "reading data"
# During these stages, the changes that name the run are not known yet.
DATA_STAGES = ("validate", "split")


class RunStream:
    """Logs the new points of the running stage's curve to the run `run_id`."""

    def __init__(self, workspace: Workspace, experiment: Experiment, run_id: str) -> None:
        self._workspace, self._experiment, self._run_id = workspace, experiment, run_id
        self._logged_points, self._heartbeat_time = set[Point](), 0

    @classmethod
    @contextmanager
    def open(cls, workspace: Workspace, params: Params, stage_name: str) -> Iterator[Self]:
        """Yield the stream of the pipeline's run, which is created if this is its first."""
        model_name = params.promote.model_name
        with open_client(workspace) as client:
            # Experiments may run concurrently, and only one may create the MLflow experiment.
            with workspace.get_lock("experiment"):
                experiment = Experiment(client, workspace, model_name)
            run_id = experiment.open_pipeline_run(workspace.experiment_name or INITIAL_NAME)
            name = client.get_run(run_id).info.run_name
            if name == INITIAL_NAME and stage_name not in DATA_STAGES:
                name = find_changes(Registry(client, model_name), workspace, params).title
            client.update_run(run_id, "RUNNING", name)
            client.set_tag(run_id, DESCRIPTION_TAG, f"It has reached the stage {stage_name}.")
            yield cls(workspace, experiment, run_id)

    def update(self) -> None:
        """Log any new points, and a heartbeat if one is due."""
        with suppress(FileNotFoundError):
            curves = json.loads(self._workspace.live_curve.read_bytes())
            points = list_points({}, {name: pd.DataFrame(rows) for name, rows in curves.items()})
            if new_points := [point for point in points if point not in self._logged_points]:
                self._experiment.log_values(self._run_id, new_points)
                self._logged_points.update(new_points)
        if (now := get_time_ms()) - self._heartbeat_time >= HEARTBEAT_MS:
            self._heartbeat_time = now
            self._experiment.client.set_tag(self._run_id, HEARTBEAT_TAG, now)


def end_failed_run(
    workspace: Workspace, params: Params, stage_name: str, error: BaseException
) -> None:
    """End the pipeline's open run, with `error` of the stage `stage_name` in its description."""
    with open_client(workspace) as client:
        experiment = Experiment(client, workspace, params.promote.model_name)
        if (run := experiment.find_pipeline_run()) and run.info.status == "RUNNING":
            run_id, is_interrupt = run.info.run_id, isinstance(error, KeyboardInterrupt)
            cause = (
                "was interrupted"
                if is_interrupt
                else f"failed: {format_code(mask_secrets(str(error)))}"
            )
            client.set_tag(run_id, DESCRIPTION_TAG, f"The stage {stage_name} {cause}")
            experiment.log_values(run_id, [], None if run.data.params else params)
            client.set_terminated(run_id, "KILLED" if is_interrupt else "FAILED")
    workspace.run_state_file.unlink(missing_ok=True)

"""The runs of an MLflow experiment: their start, their values, and the end of orphaned ones."""

import os
import platform
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd
import psutil
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from hffsl.config.schema import Params, flatten_keys
from hffsl.tracking.client import get_experiment_id
from hffsl.tracking.local_store import relocate_store
from hffsl.tracking.run_state import RunState, get_time_ms
from hffsl.utils.hashing import compute_digest
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import try_git

SOURCE_TAG, SOURCE = "mlflow.source.name", "hffsl"
DESCRIPTION_TAG = "mlflow.note.content"
# A pipeline's run is continued by each stage, so it names its workspace instead of a process.
WORKSPACE_TAG = "workspace"
# When a stage last worked on the run, in milliseconds.
HEARTBEAT_TAG = "heartbeat"
RUN_TIMEOUT_SECONDS = 3600

type Point = tuple[str, float, int]
"""A metric's key, value and step."""


class Experiment:
    """The MLflow experiment `name`. Its runs have a digest of their content, the tag `identity`."""

    def __init__(self, client: MlflowClient, workspace: Workspace, name: str) -> None:
        relocate_store(workspace)
        self.client, self._workspace = client, workspace
        self.id = get_experiment_id(client, workspace, name)
        self._workspace_id = compute_digest([bytes(workspace.root.resolve())])[:12]
        query = f"tags.`{SOURCE_TAG}` = '{SOURCE}' and attributes.status = 'RUNNING'"
        for run in filter(self._is_orphaned, client.search_runs([self.id], query)):
            client.set_terminated(run.info.run_id, "KILLED", _get_last_activity(run))

    def find_run(self, identity: str) -> Run | None:
        """Return the finished run with `identity`, if there is one."""
        query = f"tags.identity = '{identity}' and attributes.status = 'FINISHED'"
        return next(iter(self.client.search_runs([self.id], query, max_results=1)), None)

    def find_pipeline_run(self) -> Run | None:
        """Return the run that a stage of the workspace's current pipeline has opened, if any."""
        query = f"attributes.run_id = '{RunState.read(self._workspace).run_id}'"
        return next(iter(self.client.search_runs([self.id], query, max_results=1)), None)

    def open_pipeline_run(self, name: str) -> str:
        """Return the ID of the current pipeline's run. A new one has `name`."""
        if run := self.find_pipeline_run():
            return str(run.info.run_id)
        state = RunState.read(self._workspace)
        run_id = self._create_run(name, {WORKSPACE_TAG: self._workspace_id}, state.start_time)
        state._replace(run_id=run_id).write(self._workspace)
        return run_id

    @contextmanager
    def start_run(
        self,
        name: str,
        tags: dict[str, str],
        params: Params,
        metrics: Mapping[str, Any],
        curves: Mapping[str, pd.DataFrame],
        start_time: int | None = None,
    ) -> Iterator[str]:
        """Log a new run of this process, and yield its ID. It is finished if the block succeeds."""
        tags, status = tags | {"host": platform.node(), "pid": str(os.getpid())}, "FAILED"
        run_id = self._create_run(name, tags, start_time)
        try:
            self.log_values(run_id, list_points(metrics, curves), params)
            yield run_id
            status = "FINISHED"
        finally:
            self.client.set_terminated(run_id, status)

    def log_values(
        self, run_id: str, points: Iterable[Point], params: Params | None = None
    ) -> None:
        """Log `points` and any `params` to the run `run_id`."""
        now, settings = get_time_ms(), params.get_model_settings() if params else {}
        metrics = [Metric(key, value, now, step) for key, value, step in points]
        self.client.log_batch(run_id, metrics, [Param(k, str(v)) for k, v in settings.items()])

    def _create_run(self, name: str, tags: dict[str, str], start_time: int | None) -> str:
        tags = tags | {SOURCE_TAG: SOURCE, HEARTBEAT_TAG: str(get_time_ms())}
        if commit := try_git(self._workspace, "rev-parse", "--verify", "--quiet", "HEAD").strip():
            tags["mlflow.source.git.commit"] = commit
        return str(self.client.create_run(self.id, start_time, tags, name).info.run_id)

    def _is_orphaned(self, run: Run) -> bool:
        """The timeout covers another host or workspace, and a process ID that has been reused."""
        tags = run.data.tags
        if tags.get(WORKSPACE_TAG) == self._workspace_id:  # It has one pipeline at a time.
            return bool(run.info.run_id != RunState.read(self._workspace).run_id)
        if time.time() - _get_last_activity(run) / 1000 > RUN_TIMEOUT_SECONDS:
            return True
        if "pid" not in tags:
            return WORKSPACE_TAG not in tags
        return tags["host"] == platform.node() and not psutil.pid_exists(int(tags["pid"]))


def list_points(metrics: Mapping[str, Any], curves: Mapping[str, pd.DataFrame]) -> list[Point]:
    """`metrics` may be nested. The first column of each of `curves` is the step."""
    points: list[tuple[str, Any, Any]] = [(key, value, 0) for key, value in flatten_keys(metrics)]
    for curve_name, curve in curves.items():
        for column in curve.columns[1:]:
            series = zip(curve[column], curve.iloc[:, 0], strict=True)
            points += [(f"{curve_name}/{column}", value, step) for value, step in series]
    return [(key, value, int(step)) for key, value, step in points if pd.notna(value)]


def _get_last_activity(run: Run) -> int:
    return int(run.data.tags.get(HEARTBEAT_TAG, run.info.start_time))

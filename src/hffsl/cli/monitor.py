"""The main loop of `hffsl up`: starts a run when data/ changes, and prints progress and results."""

import time
from contextlib import suppress
from typing import NoReturn
from uuid import UUID

import typer
from httpx import HTTPError

from hffsl.config.io import read_params
from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.flows.deployments import RunFeed, request_retraining, schedule_retraining
from hffsl.orchestration.services.group import Services
from hffsl.orchestration.watcher import DataWatcher
from hffsl.pipeline.locks import find_running_stage
from hffsl.utils.hashing import FileSignature, get_file_signature
from hffsl.utils.text import escape_controls
from hffsl.workspace.paths import Workspace

POLL_SECONDS = 2
PROGRESS_SECONDS = 10


class Monitor:
    """Supervises `services`. `deployment_id` is that of `retrain`, deployed with `params`."""

    def __init__(
        self, services: Services, workspace: Workspace, params: Params, deployment_id: UUID
    ) -> None:
        self._services, self._workspace, self._params = services, workspace, params
        self._deployment_id, self._params_signature = deployment_id, FileSignature()
        self._feed, self._watcher = RunFeed(), DataWatcher(workspace)
        self._last_message, self._printed_at = "", time.monotonic()

    def run(self) -> NoReturn:
        """Loop until a service exits or a stop signal arrives."""
        while True:
            self._services.check_running()
            self._print_progress()
            # The next iteration retries a failed request, and the next run reports invalid params.
            with suppress(HTTPError, HffslError):
                self._print_results()
                self._request_run()
                self._apply_schedule()
            time.sleep(POLL_SECONDS)

    def _print_progress(self) -> None:
        is_interval_elapsed = time.monotonic() - self._printed_at >= PROGRESS_SECONDS
        if is_interval_elapsed and (progress := find_running_stage(self._workspace)):
            self._print_line(f"running {progress}")

    def _print_results(self) -> None:
        for message in self._feed.read_messages():
            if message != self._last_message:  # Every run repeats a persistent error.
                self._print_line(message)
            self._last_message = message

    def _request_run(self) -> None:
        """The run itself waits for data/ to settle, which overlaps with its start-up."""
        is_changed = self._params.schedule.watch and self._watcher.poll_changes()
        if is_changed and request_retraining(self._deployment_id):
            self._watcher.acknowledge_changes()

    def _apply_schedule(self) -> None:
        if (signature := get_file_signature(self._workspace.params_file)) == self._params_signature:
            return
        schedule = read_params(self._workspace.params_file).schedule
        params = self._params.model_copy(update={"schedule": schedule})
        if schedule.cron != self._params.schedule.cron:
            try:
                self._deployment_id = schedule_retraining(self._workspace, params)
                typer.echo(f"Schedule  {schedule.cron}")
            except HffslError as error:
                typer.echo(f"Schedule  unchanged: {escape_controls(str(error))}")
        self._params, self._params_signature = params, signature

    def _print_line(self, line: str) -> None:
        typer.echo(f"{time.strftime('%H:%M:%S')}  {escape_controls(line)}")
        self._printed_at = time.monotonic()

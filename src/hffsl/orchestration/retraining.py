"""A retraining run: wait until data/ is stable, run `dvc repro`, push, and report the outcome."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from hffsl.config.io import read_params
from hffsl.data.diff import ClassChange, diff_dataset_indexes, summarize_changes
from hffsl.errors import BusyError, HffslError
from hffsl.orchestration.dvc_runner import DvcRunner
from hffsl.pipeline.artifacts import read_optional_table, write_table
from hffsl.pipeline.locks import acquire_run_lock
from hffsl.pipeline.migration import migrate_workspace
from hffsl.pipeline.spec import STAGES, StageResult
from hffsl.tracking.outcome import OUTCOME_TAG, Outcome
from hffsl.tracking.summary import RegistryStatus, read_registry_status
from hffsl.utils.hashing import compute_digest, get_file_signature
from hffsl.workspace.data_snapshot import DataSnapshot, take_data_snapshot, wait_until_data_stable
from hffsl.workspace.dvc_files import repair_dvc_files
from hffsl.workspace.paths import Workspace

MAX_ATTEMPTS = 3
CONFIG_FILES = ("params.yaml", "dvc.yaml", ".dvcignore", ".dvc/config", ".dvc/config.local")


@dataclass(frozen=True)
class RetrainingRun:
    """Updates the champion of `workspace` from its current data, configuration and code."""

    workspace: Workspace
    dvc: DvcRunner
    log: Callable[[str], None]
    show_changes: Callable[[list[ClassChange]], None]
    """Receives the class changes since the last successful run, if there are any."""
    on_start: Callable[[], None]
    """Called after the run lock is acquired."""

    def run_if_stale(self) -> StageResult:
        """Call `run`, unless data/ is empty, the inputs are unchanged or a run is in progress."""
        snapshot, digest_file = take_data_snapshot(self.workspace), self.workspace.last_run_digest
        if not snapshot.file_count:  # DVC would record the empty directory as the data.
            return StageResult("idle: data/ has no images", Outcome.IDLE)
        if repair_dvc_files(self.workspace, self.log):
            digest_file.unlink(missing_ok=True)
        is_current = digest_file.exists() and digest_file.read_text() == self._hash_inputs(snapshot)
        if is_current and (status := read_registry_status(self.workspace)):
            return StageResult(f"idle: nothing new; {status.describe_aliases()}", Outcome.IDLE)
        try:
            return self.run()
        except BusyError:
            return StageResult("idle: another run is in progress", Outcome.IDLE)

    def run(self) -> StageResult:
        """Run the pipeline, and push to any DVC remote. Raise BusyError if a run is in progress."""
        index_file, last_index_file = self.workspace.dataset_index, self.workspace.last_run_index
        with acquire_run_lock(self.workspace):
            self.on_start()
            initial_status = read_registry_status(self.workspace)
            if initial_status and not last_index_file.exists() and index_file.exists():
                # The current champion comes from a plain `dvc repro`.
                write_table(pd.read_parquet(index_file), last_index_file)
            inputs_digest = self._run_pipeline()
            index = pd.read_parquet(index_file)
            if changes := diff_dataset_indexes(read_optional_table(last_index_file), index):
                self.show_changes(changes)
            decision, outcome = _get_decision(initial_status, read_registry_status(self.workspace))
            message = f"{decision}; {summarize_changes(changes)}"
            try:
                if self.dvc.has_remote():
                    self.dvc.run("push")
            except HffslError as error:
                raise HffslError(f"{error}; before that, {message}") from error
            # Written last, so that the next run retries after any failure.
            write_table(index, last_index_file)
            self.workspace.last_run_digest.write_text(inputs_digest)
        return StageResult(message, outcome)

    def _run_pipeline(self, attempts_left: int = MAX_ATTEMPTS) -> str:
        """Run `dvc repro`, and return the digest of the inputs at its start."""
        settle_seconds = read_params(self.workspace.params_file).schedule.settle_seconds
        snapshot = wait_until_data_stable(self.workspace, settle_seconds, self.log)
        repair_dvc_files(self.workspace, self.log)
        migrate_workspace(self.workspace)  # It may rewrite files that the digest covers.
        inputs_digest = self._hash_inputs(snapshot)
        try:
            self.dvc.run("repro")
        except HffslError:
            if attempts_left == 1 or take_data_snapshot(self.workspace) == snapshot:
                raise
            self.log("data/ changed during the run, so the pipeline runs again")
            return self._run_pipeline(attempts_left - 1)
        return inputs_digest

    def _hash_inputs(self, snapshot: DataSnapshot) -> str:
        """Return a digest of the data, the configuration and the code, which determine a result."""
        signatures = (repr(get_file_signature(self.workspace.root / name)) for name in CONFIG_FILES)
        code_digests = (stage.hash_code() for stage in STAGES.values())
        return compute_digest([snapshot.digest, *signatures, *code_digests])


def _get_decision(before: RegistryStatus | None, after: RegistryStatus | None) -> StageResult:
    """Return the decision that was recorded between `before` and `after`, or "unchanged"."""
    if after is None:
        raise HffslError("the pipeline has run, but the registry has no version")
    if before and before.last_decision == after.last_decision:
        return StageResult(f"unchanged: {after.describe_aliases()}")
    return StageResult(after.last_decision, Outcome(after.tags.get(OUTCOME_TAG, Outcome.COMPLETED)))

"""The paths of a workspace's files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from hffsl.errors import HffslError

TRASH_DIRECTORY = ".trash"


class WorkspacePath:
    """A descriptor for the path `relative` below a workspace's root."""

    def __init__(self, relative: str) -> None:
        self.relative = relative

    def __get__(self, workspace: "Workspace", _owner: type) -> Path:
        return workspace.root / self.relative


@dataclass(frozen=True)
class Workspace:
    """A directory with data/, data.dvc, dvc.yaml and params.yaml."""

    root: Path

    data = WorkspacePath("data")
    data_pointer = WorkspacePath("data.dvc")
    params_file = WorkspacePath("params.yaml")
    pipeline_file = WorkspacePath("dvc.yaml")
    lock_file = WorkspacePath("dvc.lock")

    inbox = WorkspacePath(".inbox")
    trash = WorkspacePath(TRASH_DIRECTORY)
    dismissals = WorkspacePath("dismissed-findings.json")
    drift_file = WorkspacePath(".cache/drift.json")
    stage_error_file = WorkspacePath(".cache/stage-error.txt")

    stage_lock = WorkspacePath(".cache/stage.lock")
    running_stage_file = WorkspacePath(".cache/stage.txt")
    dispatch_token_file = WorkspacePath(".cache/ticket.json")
    run_state_file = WorkspacePath(".cache/run.json")
    live_curve = WorkspacePath(".cache/curve.json")
    prefect_home = WorkspacePath(".prefect")
    complete_data_marker = WorkspacePath(".cache/complete-data.txt")
    last_run_digest = WorkspacePath(".cache/retrained.txt")
    last_run_index = WorkspacePath(".cache/retrained.parquet")

    fingerprints = WorkspacePath("artifacts/code")
    dataset_index = WorkspacePath("artifacts/listing.parquet")
    split = WorkspacePath("artifacts/split.parquet")
    base_support = WorkspacePath("artifacts/base_support.parquet")
    val_samples = WorkspacePath("artifacts/val_samples.parquet")
    pretrained = WorkspacePath("artifacts/pretrained")
    network_selection = WorkspacePath("artifacts/network_selection.json")
    imprinted = WorkspacePath("artifacts/imprinted")
    finetuned = WorkspacePath("artifacts/finetuned")
    candidate = WorkspacePath("artifacts/candidate")
    results = WorkspacePath("artifacts/results.parquet")

    metrics = WorkspacePath("reports/metrics.json")
    rejected = WorkspacePath("reports/rejected.csv")
    data_docs = WorkspacePath("reports/data_docs.html")
    pretrain_curve = WorkspacePath("reports/curves/pretrain.csv")
    finetune_curve = WorkspacePath("reports/curves/finetune.csv")
    accuracy_curve = WorkspacePath("reports/curves/accuracy_by_classes.csv")
    learning_curve = WorkspacePath("reports/curves/accuracy_by_shots.csv")
    findings = WorkspacePath("reports/audit.csv")
    per_class = WorkspacePath("reports/per_class.csv")
    report = WorkspacePath("reports/report.html")
    plots = WorkspacePath("reports/plots")
    samples = WorkspacePath("reports/samples")
    studies = WorkspacePath("reports/studies")

    @classmethod
    def find(cls) -> Self:
        """Return the workspace that contains the current directory."""
        cwd = Path.cwd()
        for directory in (cwd, *cwd.parents):
            if cls(directory).pipeline_file.is_file():
                return cls(directory)
        raise HffslError(f"{cwd} is not in a workspace: go to one, or create one with `hffsl init`")

    @property
    def experiment_name(self) -> str | None:
        """The name of the experiment under `dvc exp run`, and otherwise None."""
        return os.environ.get("DVC_EXP_NAME")

    @property
    def home(self) -> Path:
        """The persistent root. Under `dvc exp run --temp`, `root` is a temporary copy."""
        return Path(os.environ.get("DVC_ROOT", self.root)) if self.experiment_name else self.root

    @property
    def cache(self) -> Path:
        return self.home / ".cache"

    def get_lock(self, name: str) -> FileLock:
        """Return the inter-process lock `name`, without acquiring it."""
        self.cache.mkdir(exist_ok=True)
        return FileLock(self.cache / f"{name}.lock")

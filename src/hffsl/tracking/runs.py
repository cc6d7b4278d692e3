"""One MLflow run for each candidate.

It is completed from the stages' files, so it has everything even if DVC skipped some stages.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Run, RunTag

from hffsl.auditing.findings import Kind, summarize_findings
from hffsl.config.schema import Params
from hffsl.evaluation.accuracy_report import AccuracyReport
from hffsl.evaluation.intervals import format_accuracy
from hffsl.export.mlflow_model import write_pyfunc_files
from hffsl.models.serialization import read_manifest
from hffsl.tracking.changes import find_changes
from hffsl.tracking.experiment import DESCRIPTION_TAG, Experiment, list_points
from hffsl.tracking.local_store import MODEL_ARTIFACT, deduplicate_network_file
from hffsl.tracking.registry import Registry, has_model_files
from hffsl.utils.hashing import compute_digest
from hffsl.utils.text import format_count
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import get_data_hash

PER_CLASS_ARTIFACT = "per_class.json"


def record_run(
    registry: Registry, workspace: Workspace, params: Params, model_digest: str
) -> tuple[Run, bool]:
    """Return the finished run of the candidate with `model_digest`, and whether it is new.

    If no stage has opened a run, and an earlier one has the same content, that is returned.
    """
    metrics, data_hash = json.loads(workspace.metrics.read_bytes()), get_data_hash(workspace)
    content = json.dumps([params.get_model_settings(), metrics])
    client, identity = registry.client, compute_digest([model_digest, data_hash, content])
    with workspace.get_lock("experiment"):
        experiment = Experiment(client, workspace, registry.name)
    if not experiment.find_pipeline_run() and (run := experiment.find_run(identity)):
        if not has_model_files(client, run.info.run_id):
            _log_artifacts(client, run.info.run_id, workspace)
        return run, False
    changes, results = find_changes(registry, workspace, params), pd.read_parquet(workspace.results)
    accuracy, findings = AccuracyReport.from_results(results), _read_csv(workspace.findings)
    name = changes.title + ("" if accuracy.top1 is None else f", top-1 {accuracy.top1:.1f}%")
    run_id = experiment.open_pipeline_run(name := workspace.experiment_name or name)
    tags = {"identity": identity, "data_hash": data_hash, "candidate": metrics.pop("candidate")}
    tags[DESCRIPTION_TAG] = _describe_run(changes.description, accuracy, findings)
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()])
    metrics |= {
        key: x and round(x, 2) for key, x in (("top1", accuracy.top1), ("top5", accuracy.top5))
    }
    metrics["audit"] = {kind.value: int((findings["kind"] == kind).sum()) for kind in Kind}
    _log_values(experiment, run_id, workspace, metrics, params)
    client.log_inputs(run_id, [_describe_dataset(results, data_hash)])
    client.log_table(run_id, accuracy.per_class.round(2), PER_CLASS_ARTIFACT)
    _log_artifacts(client, run_id, workspace)
    client.update_run(run_id, name=name)
    client.set_terminated(run_id)
    return client.get_run(run_id), True


def _describe_run(changes: str, accuracy: AccuracyReport, findings: pd.DataFrame) -> str:
    # The rotations of an image are not independent samples.
    top1 = format_accuracy(accuracy.top1, accuracy.predictions["digest"].nunique())
    return f"Top-1 is {top1}. Audit: {summarize_findings(findings)}.\n\n{changes}"


def _describe_dataset(results: pd.DataFrame, data_hash: str) -> DatasetInput:
    """The UI's Dataset column shows the name and the digest, which is the start of DVC's hash."""
    images = results[results["turns"] == 0]
    counts = {"class": images["label"].nunique(), "image": len(images)}
    name = ", ".join(format_count(count, noun) for noun, count in counts.items())
    source, profile = {"uri": "data"}, {"num_rows": len(images), "data_hash": data_hash}
    dataset = Dataset(name, data_hash[:8], "local", json.dumps(source), None, json.dumps(profile))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])


def _read_csv(file: Path) -> pd.DataFrame:
    """A pipeline from which the user has removed stages may lack `file`."""
    return pd.read_csv(file) if file.exists() else pd.DataFrame(columns=["kind"])


def _log_values(
    experiment: Experiment,
    run_id: str,
    workspace: Workspace,
    metrics: dict[str, Any],
    params: Params,
) -> None:
    """Log `metrics`, `params`, and the points of the curves that no stage has streamed."""
    files = (workspace.pretrain_curve, workspace.finetune_curve, workspace.accuracy_curve)
    curves = {file.stem: _read_csv(file) for file in files}
    curves[workspace.learning_curve.stem] = _read_csv(workspace.learning_curve).iloc[:, :2]
    keys, read_history = (
        experiment.client.get_run(run_id).data.metrics,
        experiment.client.get_metric_history,
    )
    streamed = {(key, point.step) for key in keys for point in read_history(run_id, key)}
    points = [
        (key, x, step)
        for key, x, step in list_points(metrics, curves)
        if (key, step) not in streamed
    ]
    experiment.log_values(run_id, points, params)


def _log_artifacts(client: MlflowClient, run_id: str, workspace: Workspace) -> None:
    client.log_artifacts(run_id, str(workspace.candidate), MODEL_ARTIFACT)
    deduplicate_network_file(workspace, run_id)
    with TemporaryDirectory() as directory:
        write_pyfunc_files(read_manifest(workspace.candidate), Path(directory))
        client.log_artifacts(run_id, directory, MODEL_ARTIFACT)
    # The UI's comparison view shows only top-level files side by side.
    client.log_artifacts(run_id, str(workspace.plots))
    reports = (workspace.metrics, workspace.rejected, workspace.results, workspace.findings)
    files_by_directory = {
        None: (workspace.data_docs, workspace.report),
        "reports": (*reports, workspace.network_selection),
        "dvc": (workspace.params_file, workspace.data_pointer, workspace.lock_file),
    }
    for artifact_directory, files in files_by_directory.items():
        for file in filter(Path.exists, files):
            client.log_artifact(run_id, str(file), artifact_directory)

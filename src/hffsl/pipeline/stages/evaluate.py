"""Scores both models, saves the better one as the candidate, audits the data, and reports."""

import filecmp
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
from PIL import Image

from hffsl.auditing.audit_model import has_trained_embedding
from hffsl.auditing.auditor import audit_dataset
from hffsl.auditing.findings import summarize_findings
from hffsl.config.schema import Params
from hffsl.data.image_cache import ImageCache
from hffsl.data.split import Dataset
from hffsl.evaluation import plots
from hffsl.evaluation.evaluator import Evaluation, evaluate
from hffsl.evaluation.learning_curve import compute_learning_curve
from hffsl.inference.classifier import Classifier
from hffsl.models.serialization import NETWORK
from hffsl.pipeline.artifacts import open_dataset, open_images, write_frame, write_table
from hffsl.pipeline.spec import StageResult
from hffsl.reporting.run_page import RunPage
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace

SAMPLE_COUNT = 8


def run(workspace: Workspace, params: Params) -> StageResult:
    paths = {"imprinted": workspace.imprinted, "finetuned": workspace.finetuned}
    dataset = open_dataset(workspace, index=pd.read_parquet(workspace.dataset_index))
    device = params.workers.device
    imprinted = Classifier.load(workspace.imprinted, device)
    # A shared network is loaded and hashed once.
    is_shared = filecmp.cmp(workspace.imprinted / NETWORK, workspace.finetuned / NETWORK, False)
    network = imprinted.network if is_shared else None
    finetuned = Classifier.load(workspace.finetuned, device, network)
    evaluation = evaluate(imprinted, finetuned, dataset, params)
    # Plotting holds the GIL, which the audit's matrix products release.
    with ThreadPoolExecutor(1) as pool:
        reports = pool.submit(
            _write_reports, workspace, evaluation, imprinted, finetuned, dataset, params
        )
        evaluation.model.save(workspace.candidate, network_from=paths[evaluation.selected])
        write_table(evaluation.results, workspace.results)
        write_atomic(workspace.metrics, json.dumps(evaluation.metrics, indent=2) + "\n")
        _write_plots(workspace, evaluation, dataset, open_images(workspace, params))
        audit = f"audit: {summarize_findings(reports.result())}; see reports/report.html"
    return StageResult(f"{evaluation.describe()}; {audit}")


def _write_plots(
    workspace: Workspace, evaluation: Evaluation, dataset: Dataset, images: ImageCache
) -> None:
    tasks = {name: report.main_task for name, report in evaluation.reports.items()}
    curves = plots.compute_accuracy_curves(tasks)
    write_frame(workspace.accuracy_curve, curves)
    plots.plot_accuracy(curves, workspace.plots / "accuracy_by_classes.png")
    plots.plot_cosines(tasks, workspace.plots / "cosines.png")
    pairs_file = workspace.plots / "confused_pairs.png"
    plots.plot_confused_pairs(tasks["finetuned"], dataset.samples, images, pairs_file)
    _write_samples(workspace.samples, tasks[evaluation.selected].queries, images)


def _write_reports(
    workspace: Workspace,
    evaluation: Evaluation,
    imprinted: Classifier,
    finetuned: Classifier,
    dataset: Dataset,
    params: Params,
) -> pd.DataFrame:
    """Write the page and its tables, and return the audit's findings."""
    model = imprinted if has_trained_embedding(dataset.samples, params) else finetuned
    cache, is_tuned = evaluation.caches[model.network], model.network is not imprinted.network
    rejected = pd.read_csv(workspace.rejected, dtype=str, na_filter=False).itertuples(index=False)
    findings = audit_dataset(model, dataset, rejected, cache)
    curve = compute_learning_curve(model, cache, dataset.samples, params, is_tuned)
    page = RunPage(evaluation, dataset, findings, curve)
    write_frame(workspace.findings, findings)
    write_frame(workspace.learning_curve, curve)
    write_frame(workspace.per_class, page.accuracy.per_class.round(2))
    write_atomic(workspace.report, page.render())
    return findings


def _write_samples(directory: Path, queries: pd.DataFrame, images: ImageCache) -> None:
    """Write a few `queries` as files named after their class, to try `hffsl predict` on."""
    directory.mkdir(parents=True, exist_ok=True)
    samples = queries.sample(min(SAMPLE_COUNT, len(queries)), random_state=0)
    pairs = zip(samples["label"], images.get_thumbnails(samples), strict=True)
    for number, (label, pixels) in enumerate(pairs, start=1):
        name = re.sub(r"[^\w@+]+", "-", "/".join(label.split("/")[-2:]))[:56].strip("-")
        Image.fromarray(pixels.squeeze()).save(content := io.BytesIO(), "PNG")
        write_atomic(directory / f"{number}-{name}.png", content.getbuffer())

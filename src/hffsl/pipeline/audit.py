"""The audit of a workspace's current data, which need not have passed through the pipeline."""

import pandas as pd

from hffsl.auditing.audit_model import has_trained_embedding, train_audit_model
from hffsl.auditing.auditor import audit_dataset
from hffsl.auditing.findings import Finding, compute_finding_key
from hffsl.config.schema import Params
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.checks import LENIENT_VALIDATION, validate_index
from hffsl.data.index import add_ingestion_order, build_dataset_index, get_rejected_files
from hffsl.data.split import split_images
from hffsl.inference.classifier import Classifier
from hffsl.models.transaction import is_model_directory
from hffsl.pipeline.artifacts import open_dataset, open_images, read_optional_table
from hffsl.utils.files import read_entries
from hffsl.workspace.paths import Workspace


def audit_workspace(
    workspace: Workspace, params: Params
) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """Return the undismissed findings and the rejected files of data/. It writes only caches."""
    previous = read_optional_table(workspace.dataset_index)
    layout = resolve_layout(open_images(workspace, params).scan_sources())
    index = build_dataset_index(layout.images, previous)
    validate_index(index, LENIENT_VALIDATION, "data/")
    images, rejected = add_ingestion_order(index, previous), get_rejected_files(index)
    dataset = open_dataset(workspace, split_images(images, params.split, params.seed), images)
    model = _load_last_model(workspace, params) or train_audit_model(
        dataset, params, workspace.home
    )
    findings, dismissals = (
        audit_dataset(model, dataset, rejected),
        read_entries(workspace.dismissals),
    )
    digests = dict(zip(index["file"], index["digest"], strict=True))
    keys = (compute_finding_key(Finding(*row), digests) for row in findings.to_numpy())
    return findings[pd.Series([key not in dismissals for key in keys], dtype=bool)], rejected


def _load_last_model(workspace: Workspace, params: Params) -> Classifier | None:
    """Return the model that the pipeline's last audit used, whose embeddings are cached."""
    if (samples := read_optional_table(workspace.split)) is None:
        return None
    directory = (
        workspace.imprinted if has_trained_embedding(samples, params) else workspace.finetuned
    )
    return (
        Classifier.load(directory, params.workers.device) if is_model_directory(directory) else None
    )

"""The MLflow queries whose results `hffsl.tracking.summary` caches."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from hffsl.evaluation.gate.results import Check
from hffsl.evaluation.intervals import format_accuracy
from hffsl.tracking.local_store import (
    EVIDENCE_ARTIFACT,
    find_local_artifact,
    get_artifact_root,
    get_configured_uri,
)
from hffsl.tracking.outcome import Outcome
from hffsl.tracking.registry import CHALLENGER, CHAMPION, Registry, open_registry
from hffsl.tracking.summary import RegistryStatus, VersionInfo, VersionSummary
from hffsl.utils.text import format_percent
from hffsl.workspace.paths import Workspace

MAX_LISTED_VERSIONS = 20


def query_registry_status(workspace: Workspace) -> RegistryStatus:
    """Return the status of the registered model of `workspace`."""
    with open_registry(workspace, read_only=True) as registry:
        versions = map(registry.find_by_alias, (CHAMPION, CHALLENGER))
        champion, challenger = (_summarize_version(workspace, x) if x else None for x in versions)
        return RegistryStatus(champion, challenger, registry.get_tags())


def query_champion_rows(workspace: Workspace) -> dict[str, str]:
    """Return the version, the class count and the accuracy of the champion, as text by title."""
    with open_registry(workspace, read_only=True) as registry:
        return _get_champion_rows(registry, registry.get_champion())


def query_versions(workspace: Workspace) -> list[VersionInfo]:
    """Return the latest MAX_LISTED_VERSIONS versions of `workspace`, and its champion."""
    with open_registry(workspace, read_only=True) as registry:
        champion, challenger = (
            x and x.version for x in map(registry.find_by_alias, (CHAMPION, CHALLENGER))
        )
        versions = sorted(registry.list_versions(), key=lambda version: -int(version.version))
        return [
            _describe_version(registry, version, version.version == challenger)
            for index, version in enumerate(versions)
            if index < MAX_LISTED_VERSIONS or version.version == champion
        ]


def _describe_version(
    registry: Registry, version: ModelVersion, is_challenger: bool
) -> VersionInfo:
    title, run_path, failures = "", "/", []
    with (
        suppress(MlflowException, OSError),
        TemporaryDirectory() as directory,
    ):  # It may be deleted.
        run = registry.client.get_run(str(version.run_id)).info
        title, run_path = run.run_name, f"/experiments/{run.experiment_id}/runs/{run.run_id}"
        if is_challenger and version.tags.get("decision") == Outcome.BLOCKED:
            file = registry.client.download_artifacts(run.run_id, EVIDENCE_ARTIFACT, directory)
            checks = (Check(**fields) for fields in json.loads(Path(file).read_bytes())["checks"])
            failures = [(x.summary, x.next_step, x.evidence) for x in checks if not x.passed]
    number, created_at = str(version.version), version.creation_timestamp / 1000
    return VersionInfo(number, created_at, title, run_path, dict(version.tags), failures)


def _summarize_version(workspace: Workspace, version: ModelVersion) -> VersionSummary:
    path = str(version.source)
    if not get_configured_uri() and (directory := find_local_artifact(workspace, path)):
        path = str(directory.relative_to(get_artifact_root(workspace)))
    return VersionSummary(str(version.version), dict(version.tags), path)


def _get_champion_rows(registry: Registry, champion: ModelVersion) -> dict[str, str]:
    metrics = registry.client.get_run(str(champion.run_id)).data.metrics
    kind = champion.tags["candidate"]
    base_count, novel_count = int(metrics["classes.base"]), int(metrics["classes.novel"])
    created_at = datetime.fromtimestamp(champion.creation_timestamp / 1000).astimezone()
    rows = {
        "Champion": f"{registry.format_version(champion)}, {kind}, {created_at:%Y-%m-%d %H:%M}",
        "Classes": f"{base_count + novel_count:,} ({base_count:,} base, {novel_count:,} novel)",
    }

    def format_row(prefix: str, image_count: float) -> str:
        top1, top5 = metrics.get(f"{prefix}top1"), metrics.get(f"{prefix}top5")
        return f"top-1 {format_accuracy(top1, int(image_count))}, top-5 {format_percent(top5)}"

    if image_count := metrics.get("test.images"):
        rows["Test"] = format_row("test.", image_count)
    if image_count := metrics.get("cross_validation.images"):
        return rows | {
            "Accuracy": f"cross-validated {format_row('cross_validation.', image_count)}"
        }
    results = registry.load_results(champion)
    images = results.select_images()
    counts = (images[images["query"]] if results.is_complete else images)["role"].value_counts()
    rows["Among novel"] = format_row(f"{kind}.novel_", counts.get("novel", 0))
    if base_count:
        rows["Among all"] = f"novel {format_row(f'{kind}.joint_novel_', counts.get('novel', 0))}"
        rows[""] = f"base {format_row(f'{kind}.joint_base_', counts.get('base', 0))}"
    return rows

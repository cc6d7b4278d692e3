"""Gives the promotion gate its inputs from the registry, and stores its evidence."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from mlflow.entities.model_registry import ModelVersion

from hffsl.config.schema import Params
from hffsl.data.split import Dataset
from hffsl.evaluation.gate.accuracy import is_less_accurate
from hffsl.evaluation.gate.decision import Decision, evaluate_first_candidate, evaluate_gate
from hffsl.evaluation.gate.results import VersionResults
from hffsl.models.serialization import read_manifest
from hffsl.tracking.client import EmbeddedClient
from hffsl.tracking.local_store import EVIDENCE_ARTIFACT, MODEL_ARTIFACT, find_local_artifact
from hffsl.tracking.outcome import Outcome
from hffsl.tracking.registry import Registry
from hffsl.workspace.paths import Workspace

if TYPE_CHECKING:
    from hffsl.evaluation.gate.inspector import ClassInspector

BEST_TAG = "gate.best"
# How the tag `reason` starts after `hffsl promote`, in this release and in 0.1.0.
MANUAL_REASONS = ("manually", "by hand")


@dataclass(frozen=True)
class CandidateGate:
    """The gate for `version`, the candidate of `workspace`. The samples are its results."""

    registry: Registry
    version: ModelVersion
    workspace: Workspace
    dataset: Dataset
    params: Params

    def run(self, champion: ModelVersion | None, history: list[str]) -> Decision:
        """Compare the candidate with `champion`, whose predecessors have the numbers `history`."""
        classes = read_manifest(self.workspace.candidate)["classes"]
        candidate = VersionResults(classes, self.dataset.samples)
        load_inspector = partial(self._load_inspector, champion or self.version)
        tags: dict[str, object] = {}
        if champion is None:
            decision = evaluate_first_candidate(candidate, load_inspector)
        else:
            results = self.registry.load_results(champion)
            number, best = self._find_best_champion(champion, results, history)
            earlier = {} if best is results else {f"version {number}": best}
            settings = self.params.promote
            decision = evaluate_gate(candidate, results, earlier, load_inspector, settings)
            tags = {"gate.champion": champion.version, BEST_TAG: number}
        tags |= {f"gate.{key}": value for key, value in decision.metrics.items()}
        self.registry.set_version_tags(self.version, tags)
        checks = [check._asdict() for check in decision.checks if check.summary]
        self.registry.client.log_dict(
            str(self.version.run_id), {"checks": checks}, EVIDENCE_ARTIFACT
        )
        return decision

    def _find_best_champion(
        self, champion: ModelVersion, results: VersionResults, history: list[str]
    ) -> tuple[str, VersionResults]:
        """Return the most accurate champion since a person last chose one, with its number.

        The tag BEST_TAG has the answer for the history before `champion`.
        """
        earlier = list(self.registry.find_intact_versions([champion.tags.get(BEST_TAG, "")]))
        best = None
        for version in [*(earlier or self.registry.find_intact_versions(history)), champion]:
            current = results if version is champion else self.registry.load_results(version)
            if best is None or _is_manual_choice(version) or not is_less_accurate(current, best[1]):
                best = str(version.version), current
        return best or (str(champion.version), results)

    def _load_inspector(self, version: ModelVersion) -> "ClassInspector":
        from hffsl.evaluation.gate.inspector import ClassInspector
        from hffsl.inference.classifier import Classifier
        from hffsl.training.embedding_cache import EmbeddingCache

        client, directory = self.registry.client, None
        # This stage may run on a worker without the GPU that the setting names.
        device = "cpu" if self.params.workers.device == "cpu" else "auto"
        if isinstance(client, EmbeddedClient):
            directory = find_local_artifact(self.workspace, str(version.source))
        with TemporaryDirectory() as destination:
            download = partial(client.download_artifacts, str(version.run_id), MODEL_ARTIFACT)
            model = Classifier.load(directory or Path(download(destination)), device)
        return ClassInspector(model, EmbeddingCache(self.dataset, model.network))


def _is_manual_choice(version: ModelVersion) -> bool:
    """A champion that the gate did not promote got its alias in the MLflow UI."""
    is_promoted = version.tags.get("decision") == Outcome.PROMOTED
    return not is_promoted or version.tags.get("reason", "").startswith(MANUAL_REASONS)

"""The registered model: its versions, and the `champion` and `challenger` aliases."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from hffsl.config.io import read_model_name
from hffsl.errors import HffslError
from hffsl.evaluation.gate.results import VersionResults
from hffsl.models.serialization import read_manifest
from hffsl.models.transaction import MANIFEST
from hffsl.tracking.client import open_client
from hffsl.tracking.experiment import DESCRIPTION_TAG
from hffsl.tracking.local_store import MODEL_ARTIFACT, RESULTS_ARTIFACT, store_exists
from hffsl.workspace.paths import Workspace

CHAMPION = "champion"
CHALLENGER = "challenger"
DECISION_PARAGRAPH = re.compile(
    r"^\*\*(Promoted|Blocked|Held|Rolled back)\*\*: .*\n*", re.MULTILINE
)


@dataclass(frozen=True)
class Registry:
    """The registered model `name` in the store of `client`."""

    client: MlflowClient
    name: str

    def find_by_alias(self, alias: str) -> ModelVersion | None:
        """Return the version that has `alias`, or None."""
        if (model := self._find_model()) is None or alias not in model.aliases:
            return None
        return self.client.get_model_version_by_alias(self.name, alias)

    def register(self, run: Run, model_digest: str) -> ModelVersion:
        """Return the version with `model_digest`. Create it from `run` if there is none."""
        if self._find_model() is None:
            self.client.create_registered_model(self.name)
        query = f"name = '{self.name}' and tags.model_digest = '{model_digest}'"
        if versions := self.client.search_model_versions(query):
            return versions[0]
        tags = {key: run.data.tags[key] for key in ("data_hash", "candidate")}
        for key, value in run.data.metrics.items():
            model_kind, _, metric_name = key.partition(".")
            if model_kind == tags["candidate"]:
                tags[metric_name] = str(value)
            elif model_kind in ("cross_validation", "test", "top1"):
                tags[key] = str(value)
        tags["model_digest"] = model_digest
        source = f"{run.info.artifact_uri}/{MODEL_ARTIFACT}"
        description = run.data.tags.get(DESCRIPTION_TAG)
        return self.client.create_model_version(
            self.name, source, run.info.run_id, tags, description=description
        )

    def get_champion(self) -> ModelVersion:
        """Return the champion, or raise HffslError if there is none."""
        if champion := self.find_by_alias(CHAMPION):
            return champion
        if blocked := self.find_by_alias(CHALLENGER):
            cause = f"version {blocked.version} is blocked, and `hffsl status` gives the reason"
            raise HffslError(f"{self.name} has no champion yet: {cause}")
        raise HffslError(f"{self.name} has no champion yet: run `dvc repro`")

    def find_intact_versions(self, numbers: list[str]) -> Iterator[ModelVersion]:
        """Yield the versions `numbers`, except those that were deleted or have no model files."""
        versions = {str(version.version): version for version in self.list_versions()}
        for number in filter(versions.__contains__, numbers):
            if has_model_files(self.client, str(versions[number].run_id)):
                yield versions[number]

    def get_intact_version(self, number: str) -> ModelVersion:
        """Return version `number`, or raise HffslError if it or its model files are missing."""
        versions = self.list_versions()
        for version in versions:
            if str(version.version) == number:
                self._check_files(version)
                return version
        newest_number = max((int(version.version) for version in versions), default=0)
        raise HffslError(f"{self.name} has no version {number}; the newest is {newest_number}")

    def format_version(self, version: ModelVersion) -> str:
        """Return "NAME version NUMBER" for `version`."""
        return f"{self.name} version {version.version}"

    def set_alias(self, alias: str, version: ModelVersion) -> None:
        """Point `alias` at `version`."""
        self.client.set_registered_model_alias(self.name, alias, version.version)

    def clear_challenger(self) -> None:
        """Delete the challenger alias, if it exists."""
        if self.find_by_alias(CHALLENGER):
            self.client.delete_registered_model_alias(self.name, CHALLENGER)

    def get_tags(self) -> dict[str, str]:
        """Return the registered model's tags, which are empty if it does not exist."""
        return dict(model.tags) if (model := self._find_model()) else {}

    def set_tags(self, tags: Mapping[str, object]) -> None:
        """Write `tags` to the registered model, in order and as strings."""
        for key, value in tags.items():
            self.client.set_registered_model_tag(self.name, key, str(value))

    def set_version_tags(self, version: ModelVersion, tags: Mapping[str, object]) -> None:
        """Write `tags` to `version`, in order and as strings."""
        for key, value in tags.items():
            self.client.set_model_version_tag(self.name, version.version, key, str(value))

    def describe_decision(self, version: ModelVersion, decision: str, text: str) -> None:
        """Start the descriptions of `version` and its run with `decision` and the Markdown `text`.

        They replace any earlier decision, and the rest of each description stays.
        """

        def replace_decision(description: str | None) -> str:
            others = DECISION_PARAGRAPH.sub("", description or "")
            return f"**{decision.capitalize()}**: {text}\n\n{others}".strip()

        current = self.client.get_model_version(self.name, version.version)
        self.client.update_model_version(
            self.name, version.version, replace_decision(current.description)
        )
        with suppress(MlflowException):  # The user may have deleted the run.
            tags = self.client.get_run(run_id := str(version.run_id)).data.tags
            self.client.set_tag(
                run_id, DESCRIPTION_TAG, replace_decision(tags.get(DESCRIPTION_TAG))
            )
            self.client.set_tag(run_id, "decision", str(decision))

    def load_results(self, version: ModelVersion) -> VersionResults:
        """Download the class names and the evaluation results of `version`."""
        self._check_files(version)
        with TemporaryDirectory() as directory:
            manifest_file, results_file = (
                Path(self.client.download_artifacts(str(version.run_id), artifact, directory))
                for artifact in (f"{MODEL_ARTIFACT}/{MANIFEST}", RESULTS_ARTIFACT)
            )
            class_names = read_manifest(manifest_file.parent)["classes"]
            return VersionResults(class_names, pd.read_parquet(results_file))

    def list_versions(self) -> list[ModelVersion]:
        """Return every version."""
        return self.client.search_model_versions(f"name = '{self.name}'")

    def _check_files(self, version: ModelVersion) -> None:
        if not has_model_files(self.client, str(version.run_id)):
            cause = f"the files of {self.format_version(version)} are missing from the MLflow store"
            raise HffslError(f"{cause}: restore them, or delete that version")

    def _find_model(self) -> RegisteredModel | None:
        models = self.client.search_registered_models(f"name = '{self.name}'")
        return models[0] if models else None


def has_model_files(client: MlflowClient, run_id: str) -> bool:
    """Return False if the artifacts of `run_id` were deleted, but not its database record."""
    return bool(client.list_artifacts(run_id, MODEL_ARTIFACT))


@contextmanager
def open_registry(workspace: Workspace, *, read_only: bool = False) -> Iterator[Registry]:
    """Yield the registered model of `workspace`. See `open_client` for `read_only`."""
    name = read_model_name(workspace.params_file)
    check_store_exists(workspace)
    with open_client(workspace, read_only=read_only) as client:
        yield Registry(client, name)


def check_store_exists(workspace: Workspace) -> None:
    """Raise if `workspace` has no store, so that a model lookup does not create an empty one."""
    if not store_exists(workspace):
        raise HffslError("this workspace has no champion yet: run `dvc repro`")

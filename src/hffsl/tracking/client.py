"""The client of the MLflow store, whether that is embedded or remote."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository
from mlflow.store.artifact.utils.models import get_model_name_and_version
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from hffsl.errors import HffslError
from hffsl.tracking import local_store
from hffsl.tracking.local_store import build_sqlite_uri, find_local_artifact
from hffsl.tracking.migration import prepare_database
from hffsl.tracking.remote import check_reachable, find_network_error, mask_secrets_in_logs
from hffsl.workspace.paths import Workspace

# A saved view of the run table. The UI's default shows no metric.
VIEW_NAME = "hffsl"
VIEW_COLUMNS = ["metrics.`top1`", "tags.`decision`", "attributes.`Dataset`", "metrics.`top5`"]
VIEW = {
    "selectedColumns": VIEW_COLUMNS,
    "columnOrder": VIEW_COLUMNS,
    "columnWidths": {"metrics.`top1`": 80, "tags.`decision`": 100},
}


class EmbeddedClient(MlflowClient):
    """A client of the embedded store in `database`.

    It bypasses MLflow's cache of artifact locations, whose keys are the run IDs alone.
    """

    def __init__(self, workspace: Workspace, database: Path, registry_uri: str | None) -> None:
        self._local_workspace = workspace
        super().__init__(build_sqlite_uri(database), registry_uri or build_sqlite_uri(database))

    def open_artifacts(self, uri: str) -> ArtifactRepository:
        """Return the repository of a `models:/` or `runs:/` URI."""
        if uri.startswith("models:/"):  # MLflow would resolve it in the process's default store.
            name_or_id, *version = get_model_name_and_version(self, uri)
            if version:
                uri = self.get_model_version_download_uri(name_or_id, str(version[0]))
            else:
                uri = self.get_logged_model(name_or_id).artifact_location
        if uri.startswith("runs:/"):
            uri = RunsArtifactRepository.get_underlying_uri(uri, self.tracking_uri)
        path = find_local_artifact(self._local_workspace, uri)
        return get_artifact_repository(path.as_uri() if path else uri, self.tracking_uri)

    def list_artifacts(self, run_id: str, path: str | None = None) -> list[FileInfo]:
        return self.open_artifacts(f"runs:/{run_id}").list_artifacts(path)

    def download_artifacts(self, run_id: str, path: str, dst_path: str | None = None) -> str:
        if dst_path:
            Path(dst_path).mkdir(parents=True, exist_ok=True)
        return str(self.open_artifacts(f"runs:/{run_id}").download_artifacts(path, dst_path))

    def log_artifact(self, run_id: str, local_path: str, artifact_path: str | None = None) -> None:
        self.open_artifacts(f"runs:/{run_id}").log_artifact(local_path, artifact_path)

    def log_artifacts(self, run_id: str, local_dir: str, artifact_path: str | None = None) -> None:
        self.open_artifacts(f"runs:/{run_id}").log_artifacts(local_dir, artifact_path)


@contextmanager
def open_client(workspace: Workspace, *, read_only: bool = False) -> Iterator[MlflowClient]:
    """Yield a client whose failures are one-line errors.

    The embedded store is created if it is missing, and migrated if its schema is outdated. A caller
    that only reads passes `read_only`, which leaves an existing store unchanged.
    """
    mask_secrets_in_logs()
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        check_reachable(os.environ.get(variable, ""), variable)
    try:
        yield _create_client(workspace, read_only=read_only)
    except (MlflowException, SQLAlchemyError, RequestException) as error:
        cause = str(error).partition("\n")[0]
        if network_error := find_network_error(error):
            cause = f"cannot be reached ({network_error}); check it and MLFLOW_TRACKING_URI"
        # Not chained: a traceback would print the URI with its secrets.
        raise HffslError(f"MLflow at {local_store.get_tracking_uri(workspace)}: {cause}") from None


def _create_client(workspace: Workspace, *, read_only: bool) -> MlflowClient:
    if tracking_uri := local_store.get_configured_uri():
        return MlflowClient(tracking_uri, local_store.get_registry_uri(workspace))
    database = prepare_database(workspace, read_only=read_only)
    return EmbeddedClient(workspace, database, os.environ.get("MLFLOW_REGISTRY_URI"))


def get_experiment_id(client: MlflowClient, workspace: Workspace, name: str) -> str:
    """Return the ID of the experiment `name`, after creating or restoring it if necessary."""
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    # MLflow's default location is below the working directory, which may be temporary.
    location = local_store.get_artifact_root(workspace).as_uri()
    return client.create_experiment(name, None if local_store.get_configured_uri() else location)


def get_runs_page_fragment(workspace: Workspace, name: str) -> str:
    """Return the URL fragment of the runs of experiment `name`; the UI's start page is for LLMs."""
    with open_client(workspace) as client:
        experiment_id = get_experiment_id(client, workspace, name)
        client.set_experiment_tag(
            experiment_id, f"mlflow.sharedViewState.{VIEW_NAME}", json.dumps(VIEW)
        )
    query = f"workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"
    return f"#/experiments/{experiment_id}/runs?{query}"

"""Resolution of an MLflow model URI to a model version and its files."""

import re
from pathlib import Path
from typing import NamedTuple

from mlflow.artifacts import download_artifacts

from hffsl.errors import HffslError
from hffsl.models.transaction import MANIFEST
from hffsl.tracking.client import EmbeddedClient, open_client
from hffsl.tracking.local_store import get_configured_uri, get_registry_uri, read_registry_rows
from hffsl.tracking.registry import CHAMPION, check_store_exists, open_registry
from hffsl.workspace.paths import Workspace

MODEL_URI = re.compile(r"models:/+(?P<name>[^/@]+)(?:@(?P<alias>[^/]+)|/(?P<number>\d+|latest))/?")


class Version(NamedTuple):
    """The identity of a registered model version."""

    name: str
    number: str
    run_id: str | None
    """Distinguishes the versions of a recreated store, which reuses version numbers."""

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


def get_champion_uri() -> str:
    """Return the alias URI of the current workspace's champion."""
    with open_registry(Workspace.find(), read_only=True) as registry:
        return f"models:/{registry.get_champion().name}@{CHAMPION}"


def find_version(uri: str) -> Version:
    """Return the version that the `models:/` URI `uri` currently resolves to."""
    if not (match := MODEL_URI.fullmatch(uri)):
        raise HffslError(f"{uri} is invalid; expected models:/NAME@ALIAS or models:/NAME/VERSION")
    name, alias, number = match.groups()
    with open_client(_find_store_workspace(), read_only=True) as client:
        if alias:
            version = client.get_model_version_by_alias(name, alias)
        elif number != "latest":
            version = client.get_model_version(name, number)
        elif versions := client.get_registered_model(name).latest_versions:
            version = max(versions, key=lambda version: int(version.version))
        else:
            raise HffslError(f"{uri}: the model has no versions")
    return Version(name, str(version.version), version.run_id)


def get_store_signature() -> object:
    """Return a value that changes with the embedded registry, or None for another store."""
    return read_registry_rows(_find_store_workspace())


def download_model(uri: str, output_directory: Path) -> Path:
    """Download the model at `uri` into `output_directory`, and return the model's directory."""
    workspace, destination = _find_store_workspace(), str(output_directory)
    with open_client(workspace, read_only=True) as client:
        if isinstance(client, EmbeddedClient):
            directory = Path(client.open_artifacts(uri).download_artifacts("", destination))
        else:
            uris = {"tracking_uri": client.tracking_uri}
            uris["registry_uri"] = get_registry_uri(workspace)
            directory = Path(download_artifacts(uri, dst_path=destination, **uris))
    if not (directory / MANIFEST).exists():
        raise HffslError(f"{uri} has no {MANIFEST}: it is no hffsl model, or its files are missing")
    return directory


def _find_store_workspace() -> Workspace:
    """Return the current workspace. With a configured store, any working directory is valid."""
    workspace = Workspace(Path.cwd()) if get_configured_uri() else Workspace.find()
    check_store_exists(workspace)
    return workspace

"""The files of a saved model. This module does not import torch."""

import json
from pathlib import Path
from typing import Any

from hffsl.errors import HffslError
from hffsl.models import transaction
from hffsl.models.transaction import MANIFEST, read_consistently, resolve_model_directory

FORMAT_VERSION = 2
# Separate files, so that models with the same network can hard-link it.
NETWORK = "network.safetensors"
CLASSES = "classes.safetensors"


def write_model(directory: Path, files: dict[str, bytes | Path]) -> None:
    """Atomically replace the model in `directory` with `files`, by name.

    A path is a saved model, whose file of that name is hard-linked.
    """
    if transaction.is_model_directory(directory):
        read_manifest(directory)  # Raises for another program's file or a newer format.
    with transaction.replace_model_files(directory) as staging:
        for name, content in files.items():
            if isinstance(content, Path):
                transaction.link_or_copy(resolve_model_directory(content) / name, staging / name)
            else:
                (staging / name).write_bytes(content)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the content of the model.json in `directory`."""
    content = read_consistently(directory, lambda source: (source / MANIFEST).read_bytes())
    return parse_manifest(content, directory / MANIFEST)


def parse_manifest(text: str | bytes, file: Path) -> dict[str, Any]:
    """Parse `text` and check its format version. Errors name `file`."""
    try:
        manifest: dict[str, Any] = json.loads(text)
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise HffslError(f"{file} is corrupt, or is not an hffsl manifest: {error}") from error
    if version > FORMAT_VERSION:
        raise HffslError(f"{file} has format {version}, newer than {FORMAT_VERSION}: upgrade hffsl")
    return manifest

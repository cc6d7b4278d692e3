"""Loads a model from a directory, an ONNX file or the MLflow registry.

torch, MLflow and ONNX Runtime are slow to import, so each is imported only when it is needed.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from hffsl.errors import HffslError
from hffsl.inference.classifier import Classifier
from hffsl.inference.predictor import Predictor
from hffsl.tracking.summary import find_champion_path
from hffsl.utils.environment import apply_environment_defaults
from hffsl.workspace.paths import Workspace


def load(ref: str | os.PathLike[str] | None = None) -> Classifier:
    """Load a classifier onto the fastest available device.

    Args:
        ref: A model directory or an MLflow URI such as "models:/shop/2". The default is the
            champion of the workspace that contains the current directory.
    """
    apply_environment_defaults()
    ref = None if ref is None else os.fspath(ref)
    if ref is not None and _is_onnx_file(ref):
        raise HffslError(f"{ref} is an ONNX graph: pass its directory, or use hffsl.load_onnx")
    if ref is not None and not ref.startswith(("models:/", "runs:/")):
        return Classifier.load(Path(ref).expanduser())
    return _download_model(ref) if ref else load_champion(Workspace.find())


def load_champion(workspace: Workspace) -> Classifier:
    """Load the champion of `workspace`, which contains the working directory."""
    directory = find_champion_path(workspace)
    return Classifier.load(directory) if directory else _download_model(None)


def _download_model(ref: str | None) -> Classifier:
    from hffsl.tracking.lookup import download_model, get_champion_uri

    with TemporaryDirectory() as temporary_directory:
        directory = download_model(ref or get_champion_uri(), Path(temporary_directory))
        return Classifier.load(directory)


def load_onnx(file: str | os.PathLike[str]) -> Predictor:
    """Load `file`, an exported model.onnx. The result runs on ONNX Runtime, without torch."""
    apply_environment_defaults()
    from hffsl.inference.backends.onnx_runtime import OnnxClassifier

    return OnnxClassifier(Path(file).expanduser())


def load_model(ref: str | None) -> Predictor:
    """Load `ref` with `load_onnx` if it is an ONNX file, and otherwise with `load`."""
    return load_onnx(ref) if ref is not None and _is_onnx_file(ref) else load(ref)


def _is_onnx_file(ref: str) -> bool:
    return ref.endswith(".onnx") and not Path(ref).expanduser().is_dir()

"""The implementation of an export's predict_onnx.py, which imports a bundled copy of it."""

import json
import sys
from itertools import chain
from pathlib import Path

from hffsl.inference.predictor import Predictor
from hffsl.inference.results import DEFAULT_TOP
from hffsl.utils.environment import apply_environment_defaults


def load_graph(file: Path) -> Predictor:
    """Return a predictor that runs the ONNX graph in `file`."""
    apply_environment_defaults()  # Telemetry must be disabled before ONNX Runtime is imported.
    from hffsl.inference.backends.onnx_runtime import OnnxClassifier

    return OnnxClassifier(file)


def print_rows(model: Predictor, files: list[str]) -> int:
    """Print `model`'s prediction for each of `files` as JSON Lines, and return the exit code."""
    exit_code = 0
    for row in chain.from_iterable(model.predict_batches(files, DEFAULT_TOP)):
        sys.stdout.write(json.dumps(row) + "\n")
        exit_code |= "error" in row
    return exit_code

"""`hffsl.evaluate`. This module does not import torch."""

import os
import warnings
from pathlib import Path

from hffsl.data.reading import DatasetInput, PathReader, open_reader
from hffsl.errors import HffslError
from hffsl.evaluation.dataset_report import DatasetReport, evaluate_dataset
from hffsl.inference.predictor import Predictor
from hffsl.reporting.dataset_page import list_warnings, render_dataset_report
from hffsl.utils.files import write_atomic
from hffsl.utils.text import escape_controls


def evaluate(
    model: Predictor, source: DatasetInput, report: str | os.PathLike[str] | None = None
) -> DatasetReport:
    """Score `model` on labeled images, each as `model.predict` does.

    Unreadable files, classes that the model lacks and duplicates of its training images each give a
    warning.

    Args:
        model: A result of `fit`, `load` or `load_onnx`.
        source: As for `fit`. If it has a test split, or else a validation split, only that is used.
        report: A file to write a self-contained HTML report to.

    Returns:
        `top1`, `top5`, `top1_interval`, `per_class` and more. Rates are percentages.

    Raises:
        HffslError: If `source` has no readable image with a label.
    """
    result = score_source(model, source, None if report is None else Path(report))
    for message in list_warnings(result):
        warnings.warn(escape_controls(message), stacklevel=2)
    return result


def score_source(
    model: Predictor,
    source: DatasetInput,
    report_file: Path | None,
    zip_encoding: str | None = None,
) -> DatasetReport:
    """Like `evaluate`, without the warnings. `zip_encoding` is as in params.yaml."""
    if not isinstance(model, Predictor):
        raise HffslError(f"model should be a result of hffsl.load, not {type(model).__name__}")
    if report_file and report_file.suffix.lower() not in (".html", ".htm"):
        raise HffslError(f"the report {report_file} should have a name that ends in .html")
    result = evaluate_dataset(model, reader := open_reader(source, zip_encoding))
    if report_file:
        name = reader.display_name if isinstance(reader, PathReader) else "labeled images"
        write_atomic(report_file.expanduser(), render_dataset_report(result, reader, name))
    return result

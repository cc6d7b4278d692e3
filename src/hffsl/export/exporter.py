"""Export of a classifier to a self-contained directory."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hffsl.errors import HffslError
from hffsl.export.mlflow_model import ONNX_REQUIREMENTS, pin_requirements, write_pyfunc_files
from hffsl.inference.classifier import Classifier
from hffsl.models import transaction
from hffsl.models.network_files import describe_network
from hffsl.models.serialization import CLASSES, read_manifest
from hffsl.models.transaction import GRAPH, MANIFEST
from hffsl.utils.hashing import compute_digest

# Where MLflow copies the bundled package.
CODE_DIRECTORY = "code"
# Distinguishes an unmodified export from a model that a user has saved.
DIGEST_FILE = "export.stamp"
SCRIPT_FILE = "predict_onnx.py"
REQUIREMENTS_FILE = "requirements-onnx.txt"
SCRIPT_TEMPLATE = f'''"""Classify images with model.onnx, without hffsl or torch.

pip install -r {REQUIREMENTS_FILE}
python {SCRIPT_FILE} IMAGE...

In a program: `from predict_onnx import model`, then `model.predict(images)`.
"""

import sys
from pathlib import Path

DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(DIRECTORY / "{CODE_DIRECTORY}"))

from {{package}}.export.loaders.onnx_script import load_graph, print_rows

model = load_graph(DIRECTORY / "{GRAPH}")

if __name__ == "__main__":
    sys.exit(print_rows(model, sys.argv[1:]))
'''


def export_model(
    classifier: Classifier,
    output_directory: Path,
    *,
    onnx: bool,
    reference: str | None = None,
    file_names: bool = False,
) -> None:
    """Write `classifier` atomically, with the files of an MLflow pyfunc.

    Args:
        classifier: The model to export.
        output_directory: A new or empty directory, an unmodified export, or `reference`.
        onnx: Also write model.onnx, and a script that runs it without hffsl or torch.
        reference: The path or URI that `classifier` was loaded from, if any.
        file_names: Keep the names of the support images, which `neighbors` lists.
    """
    if classifier.support_index and not file_names:
        classifier = replace(classifier, support_index=classifier.support_index.remove_file_names())
    directory = output_directory.expanduser().resolve()
    _check_output_directory(directory, reference)
    is_new_directory = not directory.exists()
    try:
        with transaction.replace_model_files(directory) as staging_directory:
            package = write_pyfunc_files(describe_network(classifier.network), staging_directory)
            classifier.save(staging_directory)
            if onnx:
                _write_onnx_files(classifier, package, staging_directory)
            (staging_directory / DIGEST_FILE).write_text(_hash_model(staging_directory))
            exported_paths = _list_code_paths(staging_directory)
    except BaseException:
        if is_new_directory:
            with suppress(OSError):
                directory.rmdir()
        raise
    for stale_path in _list_code_paths(directory) - exported_paths:
        if (directory / stale_path).is_dir():
            shutil.rmtree(directory / stale_path)
        else:
            (directory / stale_path).unlink()


def _check_output_directory(directory: Path, reference: str | None) -> None:
    hint = "specify an empty or new directory"
    if not transaction.is_model_directory(directory):
        if directory.is_file() or any(directory.glob("[!.]*")):
            raise HffslError(f"{directory} is not empty and has no {MANIFEST}; {hint}")
    elif reference is None or Path(reference).expanduser().resolve() != directory:
        read_manifest(directory)
        digest_file = transaction.resolve_model_directory(directory) / DIGEST_FILE
        if not digest_file.exists() or digest_file.read_text() != _hash_model(digest_file.parent):
            raise HffslError(f"{directory} holds a saved model, which would be overwritten; {hint}")


def _hash_model(directory: Path) -> str:
    return compute_digest([(directory / name).read_bytes() for name in (MANIFEST, CLASSES)])


def _write_onnx_files(classifier: Classifier, package: str, directory: Path) -> None:
    """Write the graph, and a script that loads it with the bundled `package`."""
    from hffsl.export.onnx import write_onnx_graph

    write_onnx_graph(classifier, directory / GRAPH)
    (directory / SCRIPT_FILE).write_text(SCRIPT_TEMPLATE.format(package=package))
    requirements = pin_requirements(*ONNX_REQUIREMENTS)
    (directory / REQUIREMENTS_FILE).write_text("\n".join(requirements) + "\n")


def _list_code_paths(directory: Path) -> set[Path]:
    """Return the relative paths of the scripts and packages that exports wrote to `directory`."""
    patterns = (SCRIPT_FILE, REQUIREMENTS_FILE, f"{CODE_DIRECTORY}/hffsl_*")
    return {path.relative_to(directory) for pattern in patterns for path in directory.glob(pattern)}

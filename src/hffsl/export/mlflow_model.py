"""The files that make a model directory an MLflow pyfunc, including a copy of the inference code.

The copy is needed because hffsl is on no package index.
"""

import io
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from mlflow.models import ModelSignature
from mlflow.pyfunc import save_model
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, Object, Property
from PIL import Image

from hffsl.inference.results import DEFAULT_TOP
from hffsl.utils.hashing import PACKAGE_DIRECTORY, find_source_files, hash_code

DECODER_REQUIREMENTS = ("imagecodecs", "numpy", "pillow", "pillow-heif", "tifffile")
ONNX_REQUIREMENTS = ("onnxruntime", "safetensors", "threadpoolctl", *DECODER_REQUIREMENTS)
PYFUNC_REQUIREMENTS = ("mlflow", "pandas", *ONNX_REQUIREMENTS)
BACKBONE_REQUIREMENTS = ("timm", "torchvision")

CLASS_SCORE = Object([Property("label", "string"), Property("score", "double")])
OUTPUT_TYPES: dict[str, str | Array] = {"label": "string", "score": "double", "known": "boolean"}
OUTPUT_TYPES |= {"top": Array(CLASS_SCORE), "error": "string"}
SIGNATURE = ModelSignature(
    # Bytes only: a path would let a client read the server's files.
    inputs=Schema([ColSpec("binary", "image")]),
    outputs=Schema([ColSpec(kind, name, required=False) for name, kind in OUTPUT_TYPES.items()]),
    params=ParamSchema([ParamSpec("top", "long", DEFAULT_TOP)]),
)
RUNTIME_CODE = (
    *("errors.py", "utils", "imaging", "models", "inference", "export/loaders"),
    *(
        f"data/{name}.py"
        for name in ("archives", "discovery", "file_types", "inputs", "npz", "wordnet")
    ),
)


def write_pyfunc_files(manifest: dict[str, Any], output_directory: Path) -> str:
    """Write the files that make a saved model a pyfunc, and return the bundled package's name.

    Args:
        manifest: The network's entries in model.json, which determine the requirements.
        output_directory: A new or empty directory.
    """
    requirements = [*PYFUNC_REQUIREMENTS]
    if not manifest.get("graph", {}).get("quantized"):
        is_compact = manifest["architecture"]["backbone"] == "compact"
        requirements += ["torch", *(() if is_compact else BACKBONE_REQUIREMENTS)]
    output_directory = output_directory.absolute()
    # MLflow would include any uv project that it finds in the working directory.
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        package = bundle_runtime_code(Path(temporary_directory))
        save_model(
            str(output_directory),
            loader_module=f"{package}.export.loaders.pyfunc",
            code_paths=[package],
            signature=SIGNATURE,
            input_example=pd.DataFrame({"image": [_create_example_image()]}),
            pip_requirements=pin_requirements(*requirements),
        )
    return package


def pin_requirements(*packages: str) -> list[str]:
    """Return a sorted `NAME==VERSION` requirement for the installed version of each package."""
    # A local version label, as in 2.14.1+cpu, is not on PyPI.
    return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(packages)]


def _create_example_image() -> bytes:
    """Return a synthetic PNG image, so that the model contains none of the user's images."""
    file = io.BytesIO()
    Image.radial_gradient("L").resize((32, 32)).save(file, "PNG")
    return file.getvalue()


def bundle_runtime_code(directory: Path) -> str:
    """Copy `RUNTIME_CODE` to a package in `directory`, and return the package's name.

    The name includes a digest, so it shadows neither an installed hffsl nor another model's code.
    """
    package = f"hffsl_{hash_code(*RUNTIME_CODE)[:12]}"
    for source in find_source_files(*RUNTIME_CODE):
        path = package / source.relative_to(PACKAGE_DIRECTORY)
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        for parent in path.parents[:-1]:
            (directory / parent / "__init__.py").touch()
        code = source.read_text("utf-8").replace("from hffsl.", f"from {package}.")
        (directory / path).write_text(code, "utf-8")
    return package

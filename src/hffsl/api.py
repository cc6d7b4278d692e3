"""`hffsl.fit` and `hffsl.audit`: the pipeline's steps in one process, without a workspace."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

from hffsl.auditing.audit_model import train_audit_model
from hffsl.auditing.auditor import audit_dataset
from hffsl.config.effects import describe_unused_settings
from hffsl.config.io import apply_overrides, load_preset
from hffsl.config.schema import Params, ValidateParams, flatten_keys
from hffsl.data.checks import LENIENT_VALIDATION, validate_index
from hffsl.data.image_cache import ImageCache
from hffsl.data.index import (
    add_ingestion_order,
    build_dataset_index,
    get_file_names,
    get_rejected_files,
)
from hffsl.data.reading import DatasetInput, PathReader, Reader, open_reader
from hffsl.data.sources.local import copy_dataset
from hffsl.data.sources.registry import get_data_source
from hffsl.data.split import Dataset, count_classes, split_images
from hffsl.data.summary import describe_layout
from hffsl.evaluation.evaluator import evaluate
from hffsl.evaluation.network_selection import select_network
from hffsl.imaging.decode import Preprocessing
from hffsl.inference.classifier import Classifier
from hffsl.training.finetune import finetune
from hffsl.training.imprint import imprint
from hffsl.training.pretrain import pretrain
from hffsl.utils.environment import apply_environment_defaults
from hffsl.utils.text import escape_controls

MAX_WARNING_COUNT = 10


def fit(
    source: DatasetInput, preset: str = "photos", overrides: Mapping[str, object] | None = None
) -> Classifier:
    """Train the model that the pipeline would register for the same data and settings.

    Progress is printed to stderr, and each rejected file gives a warning. Intermediate results are
    kept in a temporary directory.

    Args:
        source: A directory or an archive with a subdirectory for each class, in any layout that a
            workspace's data/ may have; or a mapping from each class name to its images.
        preset: The name of the default settings, such as "photos" or "drawings".
        overrides: Values for keys of params.yaml, such as {"pretrain.epochs": 2}.

    Returns:
        The calibrated classifier: the better of the imprinted and the fine-tuned model.

    Raises:
        HffslError: If a setting is invalid or the data fails a check.
    """
    apply_environment_defaults()
    overrides = dict(flatten_keys(overrides or {}))
    params = apply_overrides(load_preset(preset), overrides)
    with TemporaryDirectory() as directory, _isolate_torch_state():
        dataset, _ = _read_dataset(source, preset, params, Path(directory), params.validation)
        has_base_classes = count_classes(dataset.samples)["base"] > 0
        for message in describe_unused_settings(params, overrides, has_base_classes):
            warnings.warn(message, stacklevel=2)
        model, selection = select_network(pretrain(dataset, params).model, dataset, params)
        if description := selection.describe():
            sys.stderr.write(f"imprint: {description}\n")
        imprinted = imprint(model, dataset, params)
        finetuned = finetune(imprinted, dataset, params).model
        evaluation = evaluate(imprinted, finetuned, dataset, params)
    sys.stderr.write(f"evaluate: {evaluation.describe()}\n")
    return evaluation.model


def audit(
    source: DatasetInput, preset: str = "photos", overrides: Mapping[str, object] | None = None
) -> pd.DataFrame:
    """Find the images and classes of `source` that are probably wrong. No file is changed.

    The arguments are those of `fit`. A preset without pretrained weights first trains a network.

    Returns:
        A row for each finding, the most certain first within a kind, with the columns `kind`,
        `file`, `label`, `other` and `score`.
    """
    apply_environment_defaults()
    params = apply_overrides(load_preset(preset), dict(flatten_keys(overrides or {})))
    with TemporaryDirectory() as directory, _isolate_torch_state():
        dataset, rejected = _read_dataset(
            source, preset, params, Path(directory), LENIENT_VALIDATION
        )
        return audit_dataset(train_audit_model(dataset, params), dataset, rejected)


@contextmanager
def _isolate_torch_state() -> Iterator[None]:
    """Enable gradients, and restore the caller's random generators and cuDNN mode afterwards."""
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        cudnn = torch.backends.cudnn
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        yield


def _read_dataset(
    source: DatasetInput, preset: str, params: Params, directory: Path, rules: ValidateParams
) -> tuple[Dataset, list[tuple[str, str]]]:
    """Decode and split `source`, with the caches in `directory`. Also return its rejected files."""
    reader = _open_source(source, preset, directory / "data", params.validation.zip_encoding)
    cache = ImageCache(directory, Preprocessing(**params.image.model_dump()))
    layout = reader.resolve_layout(cache.add_files(reader.read_files()))
    images = (image._replace(file=reader.get_path(image.file)) for image in layout.images)
    index = build_dataset_index(images, None)
    validate_index(index, rules, "the dataset")
    valid, rejected = add_ingestion_order(index, None), get_rejected_files(index)
    for file, reason in rejected[:MAX_WARNING_COUNT]:
        warnings.warn(escape_controls(f"{file} is not used: {reason}"), stacklevel=3)
    counts = f"{len(valid):,} images of {valid['label'].nunique():,} classes"
    counts += f"; {len(index) - len(valid):,} rejected"
    sys.stderr.write(f"validate: {counts}; {describe_layout(layout)}\n")
    samples = split_images(valid, params.split, params.seed)
    return Dataset(samples, directory, file_names=get_file_names(valid)), rejected


def _open_source(
    source: DatasetInput, preset: str, copy_directory: Path, zip_encoding: str | None
) -> Reader:
    """Read `source` in place, unless the preset's dataset must be arranged in `copy_directory`."""
    reader = open_reader(source, zip_encoding)
    if (
        isinstance(reader, PathReader)
        and (copy := get_data_source(preset).copy) is not copy_dataset
    ):
        copy_directory.mkdir()
        copy(reader.path, copy_directory)
        return PathReader(copy_directory, zip_encoding, alias=Path("data"))
    return reader

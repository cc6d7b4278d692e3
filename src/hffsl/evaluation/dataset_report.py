"""The evaluation of a model on a labeled dataset. This module does not import torch."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import pandas as pd

from hffsl.data.entries import Entry, create_entry
from hffsl.data.inputs import name_file
from hffsl.data.reading import PathReader, Reader
from hffsl.errors import HffslError
from hffsl.evaluation.accuracy_report import AccuracyReport, compute_percentage, convert_to_records
from hffsl.evaluation.intervals import format_accuracy
from hffsl.evaluation.metrics import compute_auroc
from hffsl.evaluation.training_copies import find_training_copies
from hffsl.inference.predictor import Predictor
from hffsl.inference.results import DEFAULT_TOP, Prediction
from hffsl.utils.progress import create_progress_bar

COLUMN_TYPES = {
    **dict.fromkeys(("name", "file", "label", "predicted"), "str"),
    "rank": "int",
    "score": "float",
    "known": "bool",
    "familiarity": "float",
    "nearest_file": "str",
    "similarity": "float",
}


class OpenSetResult(NamedTuple):
    """How `known` does. Images of classes that the model lacks are the unknown ones."""

    known_kept: float | None
    """The percentage of the other images that have `known` set."""
    unknown_caught: float | None
    """The percentage of the unknown images that do not."""
    auroc: float | None
    unknown_image_count: int
    unknown_classes: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class DatasetReport(AccuracyReport):
    """The result of `hffsl.evaluate`. `predictions` has COLUMN_TYPES and `is_duplicate`."""

    unknown: pd.DataFrame
    """The predictions for images of classes that the model lacks."""
    skipped: pd.DataFrame
    """The `file` and the `reason` for each image that is unreadable or has no label."""
    split: str
    """The split that was scored, or "" for all images."""
    has_support_index: bool
    """Without one, no duplicate of a training image is detected."""
    has_support_files: bool
    """Without them, only identical images are."""

    @property
    def open_set(self) -> OpenSetResult:
        known, unknown = self.predictions, self.unknown
        scores = [table["familiarity"].to_numpy() for table in (known, unknown)]
        auroc = 100 * compute_auroc(*scores) if len(known) and len(unknown) else None
        rates = (compute_percentage(known["known"]), compute_percentage(~unknown["known"]))
        return OpenSetResult(*rates, auroc, len(unknown), sorted(set(unknown["label"])))

    @property
    def duplicates(self) -> pd.DataFrame:
        """The images that duplicate a training image: `file`, `training_file` and `similarity`."""
        rows = self.predictions.loc[
            self.predictions["is_duplicate"], ["file", "nearest_file", "similarity"]
        ]
        rows = rows.sort_values("similarity", ascending=False, kind="stable", ignore_index=True)
        return rows.rename(columns={"nearest_file": "training_file"})

    @property
    def top1_without_duplicates(self) -> float | None:
        return compute_percentage(
            self.predictions.loc[~self.predictions["is_duplicate"], "rank"] == 0
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "split": self.split or None,
            "open_set": self.open_set._asdict(),
            "duplicates": convert_to_records(self.duplicates) if self.has_support_index else None,
            "top1_without_duplicates": self.top1_without_duplicates,
            "skipped": convert_to_records(self.skipped),
        }

    def __repr__(self) -> str:
        return f"DatasetReport(top-1 {format_accuracy(self.top1, self.image_count)})"


def evaluate_dataset(model: Predictor, reader: Reader) -> DatasetReport:
    """Predict the labeled images of `reader`: its test split, else its validation split, or all."""
    entries = [*map(create_entry, reader.read_files(names_only=True))]
    images = reader.resolve_layout(entries, keeps_all_tests=True).images
    if isinstance(reader, PathReader):
        images = _match_labels(images, reader, set(model.classes))
    splits = {image.split for image in images if image.label and not image.error}
    split = next((name for name in ("test", "valid") if name in splits), "")
    images = [image for image in images if image.split == split or not split]
    skipped = [
        (x.file, x.error or "not in a class directory") for x in images if x.error or not x.label
    ]
    labels = defaultdict[str, list[str]](list)  # A mapping may list a file under several classes.
    for image in images:
        if image.label and not image.error:
            labels[image.file].append(image.label)
    rows = []
    for name, result in _predict_files(model, reader, labels):
        labels[name].append(label := labels[name].pop(0))
        if isinstance(result, Prediction):
            rows.append((name, reader.get_path(name), *_summarize_prediction(result, label)))
        else:
            skipped.append((name, result))
    skipped = [(reader.get_path(name), reason) for name, reason in skipped]
    if not rows:
        source = reader.path if isinstance(reader, PathReader) else "the dataset"
        cause = ": {}: {}".format(*skipped[0]) if skipped else ""
        raise HffslError(f"{source} has no readable image with a label{cause}")
    table = pd.DataFrame(rows, columns=[*COLUMN_TYPES]).astype(COLUMN_TYPES)
    is_known = table["label"].isin(model.classes)
    known, unknown = (table[mask].reset_index(drop=True) for mask in (is_known, ~is_known))
    skipped_table = pd.DataFrame(skipped, columns=["file", "reason"])
    known["is_duplicate"], has_files = find_training_copies(
        known, reader, model.backend.preprocessing
    )
    has_index = model.support_index is not None
    return DatasetReport(known, unknown, skipped_table, split, has_index, has_files)


def _match_labels(images: list[Entry], reader: PathReader, classes: set[str]) -> list[Entry]:
    """Read labels relative to the directory, above or below the path, that gives most matches.

    So test/Fruit, whose subdirectory is Apple, and a directory that only wraps test/, both work.
    """
    parents = (reader.path if reader.path.is_dir() else reader.path.parent).resolve().parts[1:]
    labels = [image.label.split("/") if image.label else [] for image in images]
    variants = [
        labels,
        *([[*parents[-n:], *x] for x in labels] for n in range(1, len(parents) + 1)),
    ]
    while len({parts[0] for parts in labels if parts}) == 1:
        variants.append(labels := [parts[1:] for parts in labels])
    candidates = (["/".join(parts) for parts in variant] for variant in variants)
    best = max(candidates, key=lambda names: sum(name in classes for name in names))
    return [image._replace(label=label) for image, label in zip(images, best, strict=True)]


def _predict_files(
    model: Predictor, reader: Reader, names: Collection[str]
) -> Iterator[tuple[str, Prediction | str]]:
    """Yield each of the file `names`, with its prediction or the cause of its error."""
    predict = model.create_batch_predictor(DEFAULT_TOP, int(model.support_index is not None))
    batches = model.map_batches(predict, map(name_file, reader.select_files(names)))
    with create_progress_bar("predict", len(names), "images") as progress_bar:
        for name, result in chain.from_iterable(batches):
            yield str(name), result if isinstance(result, Prediction) else result.cause
            progress_bar.update()


def _summarize_prediction(prediction: Prediction, label: str) -> tuple[object, ...]:
    """A rank of DEFAULT_TOP stands for any that is not listed."""
    rank = next((i for i, x in enumerate(prediction.top) if x.label == label), DEFAULT_TOP)
    file, _, similarity = next(iter(prediction.neighbors), (None, None, None))
    scores = (prediction.score, prediction.known, prediction.familiarity)
    return label, prediction.label, rank, *scores, file, similarity

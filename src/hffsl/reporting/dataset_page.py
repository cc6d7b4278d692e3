"""The report of `hffsl evaluate`. This module does not import torch."""

from collections.abc import Iterator

import pandas as pd
from PIL import Image

from hffsl.data.discovery import decode_file
from hffsl.data.reading import Reader
from hffsl.errors import HffslError
from hffsl.evaluation.dataset_report import DatasetReport
from hffsl.imaging.decode import Preprocessing
from hffsl.reporting import accuracy_sections as sections
from hffsl.reporting.accuracy_sections import MAX_TABLE_ROWS, describe_limit, format_rate
from hffsl.reporting.page import THUMBNAIL_SIZE, Card, Page, Section, Statistic, Table, render_page
from hffsl.utils.concurrency import map_in_threads
from hffsl.utils.text import format_count, format_list

MAX_ERROR_CARDS = 30
SPLIT_NAMES = {"": "All labeled images", "test": "The test split", "valid": "The validation split"}


def list_warnings(report: DatasetReport) -> list[str]:
    """Return a sentence for each reason that `report.top1` may mislead."""
    warnings, unknown = [], report.open_set
    if count := len(report.duplicates):
        warnings.append(
            f"Duplicates of training images: {count:,} of {report.image_count:,} "
            f"({format_list(report.duplicates['file'].tolist())}). "
            f"Without them, top-1 is {format_rate(report.top1_without_duplicates)}."
        )
    if not report.has_support_index:
        warnings.append("Duplicates of training images were not checked: the model has no index.")
    elif not report.has_support_files:
        warnings.append("The training files were not found, so only exact duplicates are detected.")
    if names := [*map(repr, unknown.unknown_classes)]:
        images = format_count(unknown.unknown_image_count, "image")
        classes = f"{format_count(len(names), 'class')} that the model lacks"
        warnings.append(
            f"Counted as unknown, not in top-1: {images} of {classes} ({format_list(names)})."
        )
    if causes := [f"{file}: {reason}" for file, reason in report.skipped.to_numpy()]:
        warnings.append(f"Not scored: {format_count(len(causes), 'file')} ({format_list(causes)}).")
    return warnings


def describe_open_set(report: DatasetReport) -> str:
    """Return how `known` does, in two sentences."""
    result = report.open_set
    text = (
        f"known is true for {format_rate(result.known_kept)} of the images of the model's classes"
    )
    if not result.unknown_image_count:
        return f"{text}. Add a class that the model lacks to see how many of its images it rejects."
    images = format_count(result.unknown_image_count, "image")
    text += f", and false for {format_rate(result.unknown_caught)} of the {images} of other classes"
    return f"{text}. The AUROC is {format_rate(result.auroc)}."


def render_dataset_report(report: DatasetReport, reader: Reader, source_name: str) -> str:
    """Return the HTML of `report`, with thumbnails of the images that `reader` has."""
    names = report.predictions.groupby("label").head(sections.EXAMPLE_COUNT)
    examples = names.groupby("label")["name"].agg(list)
    page_sections = [
        *sections.build_class_sections(report, lambda label: examples.get(label, [])),
        *_build_error_sections(report.predictions),
        *sections.build_score_sections(report),
        Section("Unknown classes", f"The field {describe_open_set(report)}"),
        *_build_duplicate_sections(report.duplicates),
    ]
    error = report.calibration_error
    calibration = Statistic(
        "Calibration error", "n/a" if error is None else f"{error:.1f}", "points"
    )
    page = Page(
        f"Evaluation on {source_name}",
        f"{SPLIT_NAMES[report.split]}, each predicted once.",
        [*sections.build_statistics(report), calibration],
        list_warnings(report),
        page_sections,
    )

    def load_images(keys: list[str]) -> Iterator[tuple[str, Image.Image]]:
        files, preprocessing = (
            [*reader.select_files(set(keys))],
            Preprocessing(THUMBNAIL_SIZE, True, "pad"),
        )
        results = map_in_threads(lambda file: decode_file(preprocessing, file), files)
        for file, pixels in zip(files, results, strict=True):
            if not isinstance(pixels, HffslError):
                yield file.name, Image.fromarray(pixels)

    return render_page(page, load_images)


def _build_error_sections(predictions: pd.DataFrame) -> Iterator[Section]:
    errors = predictions[predictions["rank"] > 0].sort_values("score", ascending=False)
    cards = []
    for row in errors.head(MAX_ERROR_CARDS).to_dict("records"):
        text = f"{row['file']} has the score {row['score']:.0%}."
        if pd.notna(row["nearest_file"]):
            text += f" Its nearest support image is {row['nearest_file']}."
        cards.append(Card(f"{row['label']} → {row['predicted']}", text, [row["name"]]))
    if cards:
        text = "An error with a high score often has a wrong label."
        text += describe_limit(len(errors), MAX_ERROR_CARDS, "most confident")
        yield Section("Misclassified images", text, cards)


def _build_duplicate_sections(duplicates: pd.DataFrame) -> Iterator[Section]:
    rows = duplicates.head(MAX_TABLE_ROWS).fillna("").to_numpy()
    if cells := [(file, other, f"{similarity:.3f}") for file, other, similarity in rows]:
        text = "The model has seen these images or near-duplicates, so they overstate its accuracy."
        text += describe_limit(len(duplicates), MAX_TABLE_ROWS, "most similar")
        table = Table(("Image", "Training image", "Similarity"), cells, (2,))
        yield Section("Duplicates of training images", text, table=table)

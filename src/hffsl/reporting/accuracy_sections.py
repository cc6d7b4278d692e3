"""The parts of a page that describe an `AccuracyReport`. This module does not import torch."""

from collections.abc import Callable, Hashable, Sequence

import pandas as pd

from hffsl.evaluation.accuracy_report import AccuracyReport, Interval
from hffsl.reporting.page import Card, Chart, Section, Statistic, Table
from hffsl.utils.text import format_count

MAX_CARDS = 9
MAX_TABLE_ROWS = 1000
EXAMPLE_COUNT = 2

type ExampleFinder = Callable[[str], Sequence[Hashable]]
"""Returns the keys of a few images of a class."""


def format_rate(percentage: float | None) -> str:
    """Return `percentage` with one decimal, or "n/a" for None and NaN."""
    return "n/a" if percentage is None or pd.isna(percentage) else f"{percentage:.1f}%"


def describe_limit(count: int, limit: int, order: str) -> str:
    """Return a sentence that says that only `limit` of `count` items are shown, if that is so."""
    return f" These are the {limit:,} {order} of {count:,}." if count > limit else ""


def build_statistics(report: AccuracyReport) -> list[Statistic]:
    """Return top-1, top-5 and the number of scored images."""

    def describe_interval(interval: Interval | None) -> str:
        return "95% interval {:.1f} to {:.1f}".format(*interval) if interval else ""

    classes = format_count(len(report.per_class), "class")
    return [
        Statistic("Top-1", format_rate(report.top1), describe_interval(report.top1_interval)),
        Statistic("Top-5", format_rate(report.top5), describe_interval(report.top5_interval)),
        Statistic("Scored images", f"{report.image_count:,}", f"of {classes}"),
    ]


def build_class_sections(report: AccuracyReport, find_examples: ExampleFinder) -> list[Section]:
    """Return the sections on the confused classes and on every class."""
    cards = [
        Card(
            f"{label} → {predicted}",
            f"{format_count(count, 'image')} of the left class got the label of the right one.",
            find_examples(label),
            find_examples(predicted),
        )
        for label, predicted, count in report.confused_pairs.head(MAX_CARDS).to_numpy()
    ]
    text = "Recall is the fraction of a class's images that get its label. Precision is the "
    text += "fraction of the images with that label that belong to it."
    text += describe_limit(len(report.per_class), MAX_TABLE_ROWS, "weakest")
    confusions = "The most frequent errors." if cards else "No image was misclassified."
    return [
        Section("Classes, weakest first", text, table=tabulate_classes(report, MAX_TABLE_ROWS)),
        Section("Confused classes", confusions, cards),
    ]


def tabulate_classes(report: AccuracyReport, row_count: int) -> Table:
    """Return the first `row_count` rows of `report.per_class`, as text."""
    rows = [
        (label, f"{correct:,} of {count:,}", format_rate(recall), format_rate(precision), other)
        for label, count, correct, recall, precision, other in report.per_class[
            :row_count
        ].to_numpy()
    ]
    return Table(("Class", "Correct", "Recall", "Precision", "Confused with"), rows, (1, 2, 3))


def tabulate_coverage(report: AccuracyReport) -> Table:
    """Return `report.coverage`, as text."""
    rows = [(f"{x:.2f}", *map(format_rate, rates)) for x, *rates in report.coverage.to_numpy()]
    return Table(("Score at least", "Images accepted", "Accuracy"), rows, (0, 1, 2))


def build_score_sections(report: AccuracyReport) -> list[Section]:
    """Return the sections on the score threshold and on calibration, if there are scores."""
    if (error := report.calibration_error) is None:
        return []
    bins, image_count = report.calibration.to_numpy(), report.calibration["image_count"].sum()
    points = [(x, y) for _, x, y in report.coverage.dropna().to_numpy()]
    rows = [(format_rate(x), format_rate(y), f"{count:,.0f}") for x, y, count in bins]
    return [
        Section(
            "Choosing a score threshold",
            "Accept a prediction only if its score reaches a threshold, and have a person check "
            f"the others. Measured on {format_count(image_count, 'image')}.",
            chart=Chart("Images accepted (%)", "Accuracy (%)", points),
            table=tabulate_coverage(report),
        ),
        Section(
            "Calibration",
            "A score of 80% should be correct 80% of the time, which is the dashed line. "
            f"The expected difference is {error:.1f} points.",
            chart=Chart("Score (%)", "Accuracy (%)", [x[:2] for x in bins], has_diagonal=True),
            table=Table(("Mean score", "Accuracy", "Images"), rows, (0, 1, 2)),
        ),
    ]

"""The report of a pipeline run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from PIL import Image

from hffsl.auditing.findings import Kind, summarize_findings
from hffsl.data.split import Dataset
from hffsl.evaluation.accuracy_report import AccuracyReport
from hffsl.evaluation.evaluator import Evaluation
from hffsl.evaluation.intervals import format_accuracy
from hffsl.evaluation.learning_curve import rank_classes_by_need
from hffsl.reporting import accuracy_sections as sections
from hffsl.reporting.accuracy_sections import MAX_CARDS, describe_limit, format_rate
from hffsl.reporting.page import Card, Chart, Page, Section, Statistic, render_page
from hffsl.utils.text import format_count

type SampleKey = tuple[str, int]
"""An image's digest and its number of rotations."""

MAX_FINDING_CARDS = 12
# The title and the explanation of each kind's section, and the title of its cards.
FINDING_TEXTS = {
    Kind.LABEL_ERROR: (
        "Possible label errors",
        "The image on the left resembles the class on the right much more than its own.",
        "{label} → {other}",
    ),
    Kind.NEAR_DUPLICATE: (
        "Near-duplicates",
        "One is a resized, cropped or re-saved copy of the other, and adds no information.",
        "{label}",
    ),
    Kind.OUTLIER: (
        "Outliers",
        "The image on the left resembles neither its class, on the right, nor any other.",
        "{label}",
    ),
    Kind.LOW_QUALITY: (
        "Blurry or badly exposed images",
        "They are compared with the median image of the dataset.",
        "{label}: {other}",
    ),
    Kind.DUPLICATE_CLASS: (
        "Two classes that may be one",
        "Their images differ as little between the classes as within them.",
        "{label} = {other}",
    ),
    Kind.MIXED_CLASS: (
        "Classes that may be two",
        "The images form two unrelated groups. This is one image of each.",
        "{label}",
    ),
}


@dataclass(frozen=True)
class RunPage:
    """`findings` is from `audit_dataset`, and `learning_curve` from `compute_learning_curve`."""

    evaluation: Evaluation
    dataset: Dataset
    findings: pd.DataFrame
    learning_curve: pd.DataFrame

    @cached_property
    def accuracy(self) -> AccuracyReport:
        """Of the images that were scored by a model that had not seen them."""
        scores = self.evaluation.reports[self.evaluation.selected].confidence
        return AccuracyReport.from_results(self.evaluation.results.assign(score=scores))

    def render(self) -> str:
        """Return the HTML."""
        metrics, model = self.evaluation.metrics, self.evaluation.model
        method = "cross-validation" if "cross_validation" in metrics else "held-out images"
        subtitle = f"The {self.evaluation.selected} model. Its accuracy is from {method}."
        warnings = [] if self.accuracy.image_count else ["No image could be held out for scoring."]
        if test := metrics.get("test"):
            subtitle += (
                f" On the test split, top-1 is {format_accuracy(test['top1'], test['images'])}."
            )
        audit = Statistic(
            "Audit findings", f"{len(self.findings):,}", summarize_findings(self.findings)
        )
        page_sections = [
            *self._build_finding_sections(),
            *sections.build_class_sections(self.accuracy, self._find_examples),
            *self._build_learning_sections(),
            *sections.build_score_sections(self.accuracy),
            *_build_open_set_sections(metrics[self.evaluation.selected]),
        ]
        title = f"A model of {format_count(len(model.classes), 'class')}"
        statistics = [*sections.build_statistics(self.accuracy), audit]
        return render_page(
            Page(title, subtitle, statistics, warnings, page_sections), self._load_images
        )

    @cached_property
    def _keys_by_file(self) -> dict[str, SampleKey]:
        return {file: (digest, 0) for digest, file in self.dataset.file_names.items()}

    @cached_property
    def _examples(self) -> pd.DataFrame:
        """A few samples of each class, which the audit has not found fault with if possible."""
        samples, keys = self.dataset.samples, self._keys_by_file
        is_flagged = samples["digest"].isin({keys[x][0] for x in self.findings["file"] if x})
        samples = pd.concat([samples[~is_flagged], samples[is_flagged]])
        return samples.groupby("label").head(sections.EXAMPLE_COUNT)

    def _find_examples(self, label: str) -> list[SampleKey]:
        rows = self._examples[self._examples["label"] == label]
        return [*zip(rows["digest"].tolist(), rows["turns"].tolist(), strict=True)]

    def _load_images(self, keys: list[SampleKey]) -> Iterator[tuple[SampleKey, Image.Image]]:
        images = self.dataset.open_images(self.evaluation.model.network.preprocessing)
        thumbnails = images.get_thumbnails(pd.DataFrame(keys, columns=["digest", "turns"]))
        return zip(keys, (Image.fromarray(x.squeeze()) for x in thumbnails), strict=True)

    def _build_finding_sections(self) -> Iterator[Section]:
        for kind, (title, text, card_title) in FINDING_TEXTS.items():
            rows = self.findings[self.findings["kind"] == kind]
            cards = [
                self._build_finding_card(card_title.format_map(row), *row.values())
                for row in rows.head(MAX_FINDING_CARDS).to_dict("records")
            ]
            if limit := describe_limit(len(rows), MAX_FINDING_CARDS, "most certain"):
                limit += " The command hffsl audit lists all."
            if cards:
                yield Section(title, text + limit, cards)

    def _build_finding_card(
        self, title: str, kind: str, file: str, label: str, other: str, _score: float
    ) -> Card:
        if kind == Kind.DUPLICATE_CLASS:
            return Card(title, "", self._find_examples(label), self._find_examples(other))
        key = self._keys_by_file[file]
        if kind in (Kind.NEAR_DUPLICATE, Kind.MIXED_CLASS):
            # An exact copy was rejected, so it has no key of its own.
            return Card(title, f"{file} and {other}", [key], [self._keys_by_file.get(other, key)])
        compared = {Kind.LABEL_ERROR.value: other, Kind.OUTLIER.value: label}.get(kind)
        return Card(title, file, [key], self._find_examples(compared) if compared else [])

    def _build_learning_sections(self) -> Iterator[Section]:
        if self.learning_curve.empty:
            return
        needs = rank_classes_by_need(self.accuracy.per_class, self.evaluation.results)
        cards = [
            Card(
                row["label"],
                f"It has {format_count(row['total_count'], 'image')}; {row['correct_count']:,} of "
                f"{row['image_count']:,} were correct. It is confused with {row['confused_with']}.",
                self._find_examples(row["label"]),
            )
            for row in needs.head(MAX_CARDS).to_dict("records")
        ]
        shots, top1 = (self.learning_curve[name].tolist() for name in ("shots", "top1"))
        points = [*zip(shots, top1, strict=True)]
        chart = Chart("Images per class, at most", "Top-1 (%)", points, shots, is_logarithmic=True)
        text = describe_learning_curve(self.learning_curve)
        text += " The classes below have the most errors for their number of images." * bool(cards)
        yield Section("Would more images help?", text, cards, chart)


def describe_learning_curve(curve: pd.DataFrame) -> str:
    """Return the last step of a result of `compute_learning_curve`, as a sentence."""
    *earlier, last = curve.to_dict("records")
    text = f"With {format_count(last['shots'], 'image')} per class, top-1 is {last['top1']:.1f}%"
    if earlier:
        text += f", and with {earlier[-1]['shots']} it is {earlier[-1]['top1']:.1f}%"
    return f"{text}, on {last['queries']:,} held-out images among {last['classes']:,} classes."


def _build_open_set_sections(metrics: dict[str, Any]) -> Iterator[Section]:
    if metrics["known_kept"] is not None:
        yield Section(
            "Unknown classes",
            f"The field known is true for {format_rate(metrics['known_kept'])} of the held-out "
            f"images, and false for {format_rate(metrics['unknown_caught'])} of them when their "
            f"class is left out. The AUROC is {format_rate(metrics['unknown_auroc'])}.",
        )

"""The accuracy of labeled predictions, overall and by class. This module does not import torch."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from hffsl.evaluation.gate.results import UNSCORED_RANK
from hffsl.evaluation.intervals import compute_interval
from hffsl.evaluation.metrics import compute_calibration_error

CONFIDENCE_EDGES = (0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99, 1)
SCORE_THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
MAX_CONFUSED_PAIRS = 20

type Interval = tuple[float, float]


@dataclass(frozen=True, eq=False, repr=False)
class AccuracyReport:
    """All rates are percentages, and None or NaN if there is no image to compute one from."""

    predictions: pd.DataFrame
    """A row for each image of the model's classes: `label`, `predicted`, `rank` (0 if correct),
    and `score`, which may be NaN."""

    @classmethod
    def from_results(cls, results: pd.DataFrame) -> Self:
        """Return the report for the scored rows of `results`, a results.parquet."""
        rows = results[results["rank"] != UNSCORED_RANK]
        pairs = zip(rows["label"].tolist(), rows["beaten_by"].tolist(), strict=True)
        predicted = pd.Series([x[0] if len(x) else label for label, x in pairs], rows.index, "str")
        return cls(rows.assign(predicted=predicted, score=rows.get("score", np.nan)))

    @property
    def image_count(self) -> int:
        """The number of images that `top1` and `top5` are computed from."""
        return len(self.predictions)

    @property
    def top1(self) -> float | None:
        return compute_percentage(self.predictions["rank"] < 1)

    @property
    def top5(self) -> float | None:
        return compute_percentage(self.predictions["rank"] < 5)

    @property
    def top1_interval(self) -> Interval | None:
        """The 95% Wilson interval."""
        return None if self.top1 is None else compute_interval(self.top1, self.image_count)

    @property
    def top5_interval(self) -> Interval | None:
        return None if self.top5 is None else compute_interval(self.top5, self.image_count)

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """A row for each class that has images, weakest first.

        The columns are `label`, `image_count`, `correct_count`, `recall`, `precision` and
        `confused_with`, the most frequent wrong prediction.
        """
        is_correct = (self.predictions["rank"] == 0).groupby(self.predictions["label"])
        table = pd.DataFrame({"image_count": is_correct.size(), "correct_count": is_correct.sum()})
        predicted_counts = self.predictions["predicted"].value_counts().reindex(table.index)
        confusions = self._confusions.drop_duplicates("label").set_index("label")["predicted"]
        table["recall"] = 100 * table["correct_count"] / table["image_count"]
        table["precision"] = 100 * table["correct_count"] / predicted_counts
        table["confused_with"] = confusions.reindex(table.index, fill_value="")
        order, is_ascending = ["recall", "image_count", "precision"], [True, False, True]
        return table.sort_values(order, ascending=is_ascending).reset_index()

    @property
    def confused_pairs(self) -> pd.DataFrame:
        """The most frequent errors: `label`, `predicted` and `count`."""
        return self._confusions.head(MAX_CONFUSED_PAIRS)

    @property
    def calibration_error(self) -> float | None:
        """The expected difference of `score` and accuracy, in points."""
        scores, is_correct = (self._scored[name].to_numpy() for name in ("score", "is_correct"))
        return 100 * compute_calibration_error(scores, is_correct) if len(scores) else None

    @property
    def calibration(self) -> pd.DataFrame:
        """For each range of `score` that has images: `mean_score`, `accuracy` and `image_count`."""
        bins = self._scored.groupby(np.digitize(self._scored["score"], CONFIDENCE_EDGES[:-1]))
        means = 100 * bins[["score", "is_correct"]].mean()
        means = means.set_axis(["mean_score", "accuracy"], axis="columns")
        return means.assign(image_count=bins.size()).reset_index(drop=True)

    @property
    def coverage(self) -> pd.DataFrame:
        """For each `min_score`, the `coverage`: the images that reach it; and their `accuracy`."""
        scores, is_correct = self._scored["score"], self._scored["is_correct"]
        rows = [
            (x, compute_percentage(scores >= x), compute_percentage(is_correct[scores >= x]))
            for x in (SCORE_THRESHOLDS if len(scores) else ())
        ]
        return pd.DataFrame(rows, columns=["min_score", "coverage", "accuracy"], dtype=float)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON values. A table is a list of rows."""
        values = ("top1", "top5", "top1_interval", "top5_interval", "image_count")
        tables = ("per_class", "confused_pairs", "calibration", "coverage")
        content = {name: getattr(self, name) for name in (*values, "calibration_error")}
        return content | {name: convert_to_records(getattr(self, name)) for name in tables}

    @cached_property
    def _confusions(self) -> pd.DataFrame:
        errors = self.predictions[self.predictions["rank"] > 0]
        counts = errors.groupby(["label", "predicted"]).size().reset_index(name="count")
        return counts.sort_values("count", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def _scored(self) -> pd.DataFrame:
        rows = self.predictions[self.predictions["score"].notna()]
        return pd.DataFrame({"score": rows["score"].astype(float), "is_correct": rows["rank"] == 0})


def compute_percentage(flags: "pd.Series[bool]") -> float | None:
    """Return the percentage of `flags` that are true, or None if there are none."""
    return 100 * int(flags.sum()) / len(flags) if len(flags) else None


def convert_to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table` as JSON objects, with null for NaN."""
    return list(json.loads(table.to_json(orient="records")))

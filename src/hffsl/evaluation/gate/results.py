"""What the gate knows about a model version, and what it reports."""

from typing import NamedTuple

import pandas as pd

from hffsl.utils.text import format_list

UNSCORED_RANK = -1


class VersionResults(NamedTuple):
    """The class names of a model version, and its results.parquet, with a row for each sample."""

    classes: list[str]
    results: pd.DataFrame

    @property
    def is_complete(self) -> bool:
        """False for a version from release 0.1.0, whose results have only its queries."""
        return "query" in self.results

    def select_images(self) -> pd.DataFrame:
        """Return the rows without the copies that `split.rotations` adds."""
        return self.results[self.results["turns"] == 0]

    def select_scored(self) -> pd.DataFrame:
        """Return the rows that were scored by a model that had not seen them."""
        return self.results[self.results["rank"] != UNSCORED_RANK]

    def select_unrotated_classes(self) -> list[str]:
        """Return `classes` without those that `split.rotations` adds."""
        if self.is_complete:
            return list(self.select_images()["label"].unique())
        names = set(self.classes)
        rotations = ({f"{name}@{angle}" for angle in (90, 180, 270)} for name in self.classes)
        rotated = set().union(*(group for group in rotations if group <= names))
        return [name for name in self.classes if name not in rotated]


class Check(NamedTuple):
    """The result of one question of the gate."""

    passed: bool
    summary: str
    evidence: dict[str, str]
    """For each class that caused a failure, the most affected first."""
    next_step: str = ""

    def describe(self) -> str:
        """Return the summary, and for a failure the first classes and the next step."""
        if self.passed:
            return self.summary
        items = [f"{label!r} {evidence}".strip() for label, evidence in self.evidence.items()]
        classes = f" [{format_list(items)}]" if items else ""
        return f"{self.summary}{classes}: {self.next_step}"

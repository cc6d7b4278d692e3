"""The result of an audit. This module does not import torch."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from hffsl.utils.hashing import compute_digest
from hffsl.utils.text import format_count


class Kind(StrEnum):
    LABEL_ERROR = "label_error"
    NEAR_DUPLICATE = "near_duplicate"
    OUTLIER = "outlier"
    LOW_QUALITY = "low_quality"
    DUPLICATE_CLASS = "duplicate_class"
    MIXED_CLASS = "mixed_class"


NOUNS = {
    Kind.LABEL_ERROR: "label error",
    Kind.NEAR_DUPLICATE: "near-duplicate",
    Kind.OUTLIER: "outlier",
    Kind.LOW_QUALITY: "low-quality image",
    Kind.DUPLICATE_CLASS: "duplicate class",
    Kind.MIXED_CLASS: "mixed class",
}


class Finding(NamedTuple):
    """The field names are the public column names."""

    kind: str
    file: str
    """Empty for a duplicate class. For a mixed class, an image of one of its parts."""
    label: str
    other: str
    """The suggested label, the other file or class, or the cause of low quality."""
    score: float
    """Higher is more certain. Scores of different kinds are not comparable."""


def compute_finding_key(finding: Finding, digests: Mapping[str, str]) -> str:
    """Return a key that survives a move of the files. `digests` has each file's digest."""
    kind, file, label, other, _ = finding
    subjects = {
        Kind.NEAR_DUPLICATE.value: [
            digests.get(file, ""),
            digests.get(other, digests.get(file, "")),
        ],
        Kind.DUPLICATE_CLASS.value: [label, other],
        Kind.MIXED_CLASS.value: [label],
    }.get(kind, [digests.get(file, "")])
    return compute_digest([repr((kind, sorted(subjects)))])


def tabulate_findings(findings: list[Finding]) -> pd.DataFrame:
    """Return a row for each of `findings`, by kind, and the most certain first within a kind."""
    order: dict[str, int] = {kind: index for index, kind in enumerate(Kind)}
    rows = [x._replace(kind=str(x.kind), score=round(x.score, 4)) for x in findings]
    rows.sort(key=lambda row: (order[row.kind], -row.score, row))
    types = dict.fromkeys(Finding._fields, "str") | {"score": "float"}
    return pd.DataFrame(rows, columns=[*types]).astype(types)


def summarize_findings(findings: pd.DataFrame) -> str:
    """Return the number of `findings` of each kind, such as "2 label errors, 1 outlier"."""
    counts = findings["kind"].value_counts()
    parts = [format_count(counts[kind], noun) for kind, noun in NOUNS.items() if kind in counts]
    return ", ".join(parts) or "no findings"

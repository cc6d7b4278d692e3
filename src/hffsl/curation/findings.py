"""The findings of the last audit that still apply, and that nobody has dismissed."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hffsl.auditing.findings import NOUNS, Finding, Kind, compute_finding_key
from hffsl.curation.catalog import Catalog
from hffsl.utils.text import FORMULA_PREFIXES

PAIR_KINDS = (Kind.NEAR_DUPLICATE, Kind.MIXED_CLASS)
CLASS_KINDS = (Kind.LABEL_ERROR, Kind.DUPLICATE_CLASS)


class OpenFinding(NamedTuple):
    key: str
    finding: Finding

    def describe(self) -> str:
        """Return, for example, "the outlier data/cup/1.jpg"."""
        kind, file, label, *_ = self.finding
        subject = label if kind in (Kind.DUPLICATE_CLASS, Kind.MIXED_CLASS) else file
        return f"the {NOUNS[Kind(kind)]} {subject}"


def read_findings(file: Path) -> list[Finding]:
    """Return the rows of `file`, an audit.csv, without the apostrophes of `escape_formulas`."""
    prefixes = tuple(f"'{prefix}" for prefix in FORMULA_PREFIXES)
    rows = pd.read_csv(file, dtype=str, na_filter=False).to_numpy().tolist()
    return [
        Finding._make([*(x[x.startswith(prefixes) :] for x in cells), float(score)])
        for *cells, score in rows
    ]


def select_open_findings(
    findings: list[Finding], catalog: Catalog, dismissals: Mapping[str, str]
) -> list[OpenFinding]:
    """Return those of `findings` whose files and classes are unchanged in `catalog`."""

    def is_current(kind: str, file: str, label: str, other: str, _score: float) -> bool:
        others = (
            catalog.files
            if kind in PAIR_KINDS
            else catalog.classes
            if kind in CLASS_KINDS
            else None
        )
        has_label = file in catalog.files and catalog.files[file].label == label
        return (has_label if file else label in catalog.classes) and (
            others is None or other in others
        )

    current = [finding for finding in findings if is_current(*finding)]
    names = (name for x in current for name in (x.file, x.other) if name in catalog.files)
    digests = {name: catalog.files[name].digest for name in names}
    keyed = (OpenFinding(compute_finding_key(finding, digests), finding) for finding in current)
    return [item for item in keyed if item.key not in dismissals]

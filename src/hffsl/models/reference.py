"""What a model's predictions looked like in its evaluation, and the drift of later ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

MIN_RECENT_COUNT = 30
# A change is drift if it is this large, and this many standard errors.
MIN_CHANGE = 0.1
MIN_STANDARD_ERRORS = 3


class Summary(NamedTuple):
    """Of a set of predictions. The field names are stored in model.json, under `reference`."""

    image_count: int
    mean_score: float
    score_variance: float
    unknown_fraction: float

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self | None:
        """Return the reference in `manifest`, a model.json, if it has one."""
        return cls(**manifest["reference"]) if "reference" in manifest else None

    @classmethod
    def from_scores(cls, scores: Sequence[float], unknown_fraction: float) -> Self:
        """Summarize one or more `scores`."""
        values = (float(np.mean(scores)), float(np.var(scores)), unknown_fraction)
        return cls(len(scores), *(round(value, 5) for value in values))


def is_drifting(recent: Summary | None, reference: Summary | None) -> bool | None:
    """Return whether `recent` has lower scores or more unknown images, or None for no data."""
    if not (recent and reference) or recent.image_count < MIN_RECENT_COUNT:
        return None
    # One observation of each outcome is added, so that a few images give no certainty.
    fractions = [
        (x.unknown_fraction * x.image_count + 1) / (x.image_count + 2) for x in (recent, reference)
    ]
    changes = (
        (reference.mean_score - recent.mean_score, recent.score_variance, reference.score_variance),
        (recent.unknown_fraction - reference.unknown_fraction, *(p * (1 - p) for p in fractions)),
    )
    return any(
        change >= MIN_CHANGE
        and change
        >= MIN_STANDARD_ERRORS * math.sqrt(a / recent.image_count + b / reference.image_count)
        for change, a, b in changes
    )

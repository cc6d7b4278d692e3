"""Metrics of scored queries. This module does not import torch."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from hffsl.training.ranking import QueryScores

CONFIDENCE_BIN_COUNT = 15


def compute_subset_accuracy(scores: "QueryScores", class_count: int) -> float:
    """Return the exact expected top-1, in percent, among `class_count` random classes.

    These include the true class. A query is correct if no class that outranks it is sampled.
    """
    other_count = scores.class_count - 1
    exclusion_rates = (1 - (class_count - 1) / (other_count - np.arange(other_count))).clip(min=0)
    accuracy_by_rank = np.concatenate([[1], np.cumprod(exclusion_rates)])
    return 100 * float(accuracy_by_rank[scores.ranks].mean())


def compute_auroc(positives: ArrayLike, negatives: ArrayLike) -> float:
    """Return the probability that one of `positives` exceeds one of `negatives`."""
    # scikit-learn, which has this, takes a second to import.
    ordered, values = np.sort(np.asarray(negatives)), np.asarray(positives)
    wins = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return float(wins.mean() / 2 / len(ordered))


def compute_calibration_error(
    confidence: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bins = np.minimum(confidence * CONFIDENCE_BIN_COUNT, CONFIDENCE_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(bins))

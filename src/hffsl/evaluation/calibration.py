"""Fits the softmax scale and the open-set threshold on held-out queries.

For the threshold, each query is scored twice: as a known sample, and as an unknown one, with its
class left out.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hffsl.evaluation.metrics import compute_auroc, compute_calibration_error
from hffsl.models.arrays import FloatArray
from hffsl.models.calibration import NEIGHBOR_COUNT, Calibration
from hffsl.models.heads.base import Head
from hffsl.training.ranking import QueryScores, score_queries

SCALE_GRID = np.geomspace(2, 200, 49).round(2).tolist()
GAP_BIN_WIDTH = 2**-11
GAP_BIN_COUNT = 8192
# Pairs of a contrast and a compactness weight. The first gives the highest cosine itself.
OPEN_SET_GRID = [*product((0.0, 0.25, 0.5, 0.75), (0.0, 0.35))]
# With fewer classes, each added class changes the nearest negatives too much for a contrast.
MIN_CONTRAST_CLASSES = 50
# Limits the queries whose softmax is computed, which takes another pass over all classes.
MAX_SOFTMAX_QUERIES = 5000
MAX_THRESHOLD_CLASSES = 2000
METRICS = ("calibration_error", "unknown_auroc", "cosine_auroc", "known_kept", "unknown_caught")


class CalibrationSamples(NamedTuple):
    """Each tensor has a row for each of N held-out queries."""

    labels: Tensor
    is_correct: Tensor
    known: Tensor
    """The result of `tabulate_open_set_scores` among all classes."""
    unknown: Tensor
    """The same without the query's class."""
    log_confidence: Tensor
    """(N, scales): the highest log probability for each of SCALE_GRID, or NaN if not sampled."""
    gaps: Tensor
    """(N, 2): from the highest score to those of the true class and of the nearest negative."""

    def select_rows(self, mask: Tensor) -> "CalibrationSamples":
        return CalibrationSamples(*(column[mask] for column in self))


class CalibrationResult(NamedTuple):
    calibration: Calibration
    metrics: dict[str, float | None]
    """METRICS in percent, which are None if there are too few classes."""
    confidence: FloatArray
    """Each query's cross-validated `score`, or NaN if it was not computed."""


def measure_queries(embeddings: Tensor, scores: QueryScores, head: Head) -> CalibrationSamples:
    """Return the samples of the (N, D) held-out `embeddings`, which `head` gave `scores`."""
    labels, positives = torch.tensor(scores.labels), torch.tensor(scores.positive_scores)
    negatives = torch.tensor(scores.negative_scores[:, : 1 + NEIGHBOR_COUNT])
    nearest, is_correct = torch.tensor(scores.negative_indices[:, 0]), scores.ranks == 0
    top_scores = torch.column_stack([positives, negatives]).sort(descending=True).values
    predicted = labels.where(torch.tensor(is_correct), nearest)
    log_confidence = torch.full((len(labels), len(SCALE_GRID)), math.nan)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    if len(rows := order[:MAX_SOFTMAX_QUERIES]):
        log_confidence[rows] = _compute_log_confidence(embeddings[rows], head)
    return CalibrationSamples(
        labels,
        torch.tensor(is_correct),
        tabulate_open_set_scores(top_scores, predicted, head),
        tabulate_open_set_scores(negatives, nearest, head),
        log_confidence,
        top_scores[:, :1] - torch.column_stack([positives, negatives[:, 0]]),
    )


def tabulate_open_set_scores(top_scores: Tensor, predicted: Tensor, head: Head) -> Tensor:
    """Return a column of open-set scores for each of OPEN_SET_GRID.

    Args:
        top_scores: The highest scores of each of N queries, in descending order.
        predicted: (N,) indices of the classes with the highest score.
        head: The head that gave those scores.
    """
    compactness = torch.from_numpy(head.compactness)[predicted]
    options = (Calibration(1, contrast, compactness_weight=x) for contrast, x in OPEN_SET_GRID)
    return torch.column_stack([x.compute_open_set_score(top_scores, compactness) for x in options])


def calibrate(
    samples: CalibrationSamples, head: Head, scale: float, unknown_fraction: float
) -> CalibrationResult:
    """Fit a calibration, and cross-validate it in two folds of classes.

    Args:
        samples: The held-out queries.
        head: The head to calibrate.
        scale: The softmax scale to keep if there are no queries.
        unknown_fraction: The expected fraction of unknown-class images.
    """
    no_metrics, count = dict.fromkeys(METRICS), len(samples.labels)
    no_confidence = np.full(count, np.nan, np.float32)
    if not count:
        calibration = Calibration(scale, threshold=_estimate_threshold(head))
        return CalibrationResult(calibration, no_metrics, no_confidence)

    def fit_subset(subset: CalibrationSamples) -> tuple[int, int, float]:
        index = _select_open_set_score(subset, head.class_count >= MIN_CONTRAST_CLASSES)
        return _select_scale(subset), index, _fit_threshold(subset, index, unknown_fraction)

    scale_index, column, threshold = fit_subset(samples)
    contrast, weight = OPEN_SET_GRID[column]
    cosine_threshold = _fit_threshold(samples, OPEN_SET_GRID.index((0, weight)), unknown_fraction)
    calibration = Calibration(
        SCALE_GRID[scale_index], contrast, threshold, cosine_threshold, head.class_count, weight
    )
    # The folds are by class, since the queries of one class are correlated.
    folds = samples.labels.unique(return_inverse=True)[1] % 2
    is_sampled, rows = ~samples.log_confidence[:, 0].isnan(), torch.arange(count)
    if len(folds[is_sampled].unique()) < 2:
        return CalibrationResult(calibration, no_metrics, no_confidence)
    by_fold = zip(*(fit_subset(samples.select_rows(folds != x)) for x in (0, 1)), strict=True)
    scale_indices, columns, thresholds = (torch.tensor(pair)[folds] for pair in by_fold)
    confidence = samples.log_confidence[rows, scale_indices].exp()
    margins = [x[rows, columns] - thresholds for x in (samples.known, samples.unknown)]
    fractions = (
        compute_calibration_error(
            confidence[is_sampled].numpy(), samples.is_correct[is_sampled].numpy()
        ),
        compute_auroc(*margins),
        compute_auroc(samples.known[:, 0], samples.unknown[:, 0]),
        float((margins[0] >= 0).float().mean()),
        float((margins[1] < 0).float().mean()),
    )
    metrics = dict(zip(METRICS, (100 * value for value in fractions), strict=True))
    return CalibrationResult(calibration, {**metrics}, confidence.numpy())


def _select_open_set_score(samples: CalibrationSamples, allows_contrast: bool) -> int:
    """Return the column with the highest AUROC. A contrast must gain more than the noise."""
    contrast_cost = 0.3 / math.sqrt(len(samples.known)) if allows_contrast else 1
    aurocs = np.array([*map(compute_auroc, samples.known.T, samples.unknown.T)])
    return int(np.argmax(aurocs - [contrast_cost * bool(x) for x, _ in OPEN_SET_GRID]))


def _fit_threshold(samples: CalibrationSamples, column: int, fraction: float) -> float:
    """Return the `fraction` quantile of a mixture in which that fraction of samples is unknown."""
    count = len(samples.known)
    values, order = torch.cat([samples.known, samples.unknown])[:, column].sort()
    mixture = torch.tensor([1 - fraction, fraction], dtype=torch.float64)
    cumulative = (mixture[order // count] / count).cumsum(0)
    last_below = min(int((cumulative < fraction - 1e-9).sum()), len(values) - 2)
    return round(float(values[last_below : last_below + 2].mean()), 4)  # The middle of any gap.


def _estimate_threshold(head: Head) -> float:
    """Without queries, each class's weight serves as a sample of a class that is left out."""
    labels = torch.arange(0, head.class_count, head.class_count // MAX_THRESHOLD_CLASSES + 1)
    weights = torch.from_numpy(head.weights[labels.numpy()])
    samples = normalize(weights) if head.expects_unit_embeddings else weights[:, 0]
    # The scores of known samples are not available, so the threshold is low.
    nearest = score_queries(samples, labels, head).negative_scores[:, 0]
    return round(float(np.quantile(nearest, 0.25)), 4)


def _compute_log_confidence(embeddings: Tensor, head: Head) -> Tensor:
    """Return the (N, scales) highest log probabilities."""
    # A histogram of each score's gap to the maximum avoids a pass over the classes for each scale.
    exponents = torch.outer(torch.arange(GAP_BIN_COUNT) * GAP_BIN_WIDTH, torch.tensor(SCALE_GRID))
    terms, chunks = (-exponents).clamp(min=-60).exp(), []  # Denormal numbers are slow.
    for rows in head.iterate_chunks(len(embeddings)):
        scores = head.score(embeddings[rows])
        gaps = (scores.amax(dim=1, keepdim=True) - scores).div_(GAP_BIN_WIDTH).round_()
        bins = gaps.nan_to_num_().clamp_(max=GAP_BIN_COUNT - 1).long()
        counts = torch.zeros(len(bins), GAP_BIN_COUNT).scatter_add_(1, bins, gaps.fill_(1))
        chunks.append(-(counts @ terms).log())
    return torch.cat(chunks)


def _select_scale(samples: CalibrationSamples) -> int:
    """Temperature scaling: return the index of the scale with the highest likelihood."""
    samples = samples.select_rows(~samples.log_confidence[:, 0].isnan())
    # If a few queries are all correct, the likelihood alone would give certainty. So a fraction
    # 1 / (N + 2) of each query counts for the nearest negative class (Laplace's rule).
    positive_gap, negative_gap = samples.gaps.mean(dim=0)
    gap = positive_gap.lerp(negative_gap, 1 / (len(samples.gaps) + 2))
    return int((gap * torch.tensor(SCALE_GRID) - samples.log_confidence.mean(dim=0)).argmin())

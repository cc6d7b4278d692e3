"""Images that do not resemble their class: label errors and outliers."""

from typing import NamedTuple

import torch
from torch import Tensor

from hffsl.auditing.embeddings import CHUNK_SIZE, LabeledEmbeddings

# Relative to the median: an image with a higher cosine with its own class is not examined.
MAX_SUSPECT_COSINE = 0.75
# A label error's cosine with the other class, relative to that median.
MIN_ERROR_COSINE = 0.36
# The cosine with the other class minus that with the own one.
MIN_ERROR_MARGIN = 0.13
# The margin is lowered by this for each standard deviation, of the cosines with other classes, that
# an image's cosine with its own class has. So an image between two similar classes is no error.
OWN_CLASS_PENALTY = 0.09
MIN_STANDARD_DEVIATION = 0.05
# An outlier's cosines, relative to the median one with the own class. The second limit also passes
# an own cosine that is this many robust standard deviations below the median.
MAX_OUTLIER_OTHER_COSINE = 0.65
MAX_OUTLIER_OWN_COSINE = 0.08
OUTLIER_DEVIATIONS = 4.5
# The ratio of a normal distribution's standard deviation to its median absolute deviation.
MAD_SCALE = 1.48


class Misfits(NamedTuple):
    """Each tensor has an element for each of the images that do not resemble their class."""

    rows: Tensor
    is_outlier: Tensor
    """True if the image does not resemble another class either."""
    nearest_classes: Tensor
    scores: Tensor
    """For a label error, the margin. For an outlier, 1 minus its highest relative cosine."""


def find_misfits(embeddings: LabeledEmbeddings) -> Misfits:
    """Compare each image with the mean of each class, where its own class is without it."""
    own, median = embeddings.own_cosines, embeddings.own_cosines.nanmedian()
    rows = ((own < MAX_SUSPECT_COSINE * median) & (median > 0)).nonzero()[:, 0]
    nearest = [
        _score_other_classes(embeddings, x).nan_to_num_(-1).max(1) for x in rows.split(CHUNK_SIZE)
    ]
    other, classes = map(torch.cat, zip(*nearest, strict=True))
    sample = _score_other_classes(embeddings, torch.arange(0, len(own), len(own) // 256 + 1))
    deviation = (sample - sample.nanmean()).square().nanmean().sqrt().clamp(MIN_STANDARD_DEVIATION)
    own_deviation = MAD_SCALE * (own - median).abs().nanmedian()
    max_own = max(MAX_OUTLIER_OWN_COSINE * median, median - OUTLIER_DEVIATIONS * own_deviation)
    own = own[rows]
    margins = other - own - OWN_CLASS_PENALTY * own / deviation
    is_error = (margins > MIN_ERROR_MARGIN) & (other > own.clamp(MIN_ERROR_COSINE * median))
    is_outlier = ~is_error & (own < max_own) & (other < MAX_OUTLIER_OTHER_COSINE * median)
    scores = torch.where(is_outlier, 1 - torch.maximum(own, other) / median, margins)
    return Misfits(
        *(column[is_error | is_outlier] for column in (rows, is_outlier, classes, scores))
    )


def _score_other_classes(embeddings: LabeledEmbeddings, rows: Tensor) -> Tensor:
    """Return the (M, C) cosines of the images `rows`, with NaN for each one's own class."""
    cosines = embeddings.values[rows] @ embeddings.class_directions.T
    return cosines.scatter_(1, embeddings.labels[rows, None], torch.nan)

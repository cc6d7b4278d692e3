"""Blurry and badly exposed images, relative to the median image of their dataset."""

import numpy as np
import torch
from numpy.typing import NDArray

from hffsl.evaluation.alignment import convert_images, find_content
from hffsl.imaging.decode import Pixels
from hffsl.models.arrays import FloatArray

MEASURE_COUNT = 3
MAX_MEASURED_SIZE = 112
HIGHLIGHT_QUANTILE = 0.98
MIN_CLIPPED_VALUE = 248
# The lowest values that pass, relative to the median: of the sharpness, of the highlights'
# brightness, and of the fraction of pixels that are not clipped.
MIN_RATIOS = {"blurry": 0.55, "underexposed": 0.33, "overexposed": 0.42}


def measure_images(pixels: Pixels) -> FloatArray:
    """Return the (N, MEASURE_COUNT) measures of (N, H, W, channels) `pixels`, as in MIN_RATIOS."""
    images = convert_images(pixels, MAX_MEASURED_SIZE)
    gray = images.mean(dim=1)

    def compute_energy(order: int) -> torch.Tensor:
        return torch.stack([gray.diff(order, axis).square().mean((1, 2)) for axis in (1, 2)])

    # Blur lowers the second derivative more than the first, whatever the contrast is.
    sharpness = (compute_energy(2) / compute_energy(1).clamp(min=1e-3)).mean(dim=0).sqrt()
    highlights = np.quantile(gray[:, ::2, ::2].flatten(1).numpy(), HIGHLIGHT_QUANTILE, axis=1)
    # A white border, as around a product, is not overexposure.
    rows, columns = find_content(images)
    mask = rows[:, :, None] & columns[:, None]
    clipped = ((images.amax(dim=1) >= MIN_CLIPPED_VALUE) & mask).sum((1, 2))
    unclipped = 1 - clipped / mask.sum((1, 2)).clamp(min=1)
    return np.stack([sharpness.numpy(), highlights, unclipped.numpy()], axis=1, dtype=np.float32)


def find_low_quality(measures: FloatArray) -> tuple[NDArray[np.int64], list[str], FloatArray]:
    """Return the failing rows of `measures`, each one's cause, and 1 minus its value / limit."""
    medians = np.median(measures, axis=0)
    limits = medians * [*MIN_RATIOS.values()]
    if medians[-1] < 0.5:  # Clipping is normal, as in drawings on white paper.
        limits[-1] = 0
    scores = (limits - measures) / limits.clip(1e-6)
    rows = np.flatnonzero(scores.max(axis=1) > 0)
    causes = np.array([*MIN_RATIOS])[scores[rows].argmax(axis=1)]
    return rows, causes.tolist(), scores[rows].max(axis=1)

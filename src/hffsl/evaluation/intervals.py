"""Confidence intervals of accuracies. This module does not import torch."""

import math

from hffsl.utils.text import format_count

# The two-sided 95% quantile of the normal distribution.
Z_95 = 1.96


def compute_interval(accuracy: float, image_count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of `accuracy` on `image_count` images, all in percent."""
    fraction, prior = accuracy / 100, Z_95**2 / image_count
    center = fraction + prior / 2
    radius = math.sqrt(prior * (fraction * (1 - fraction) + prior / 4))
    return max(0, 100 * (center - radius) / (1 + prior)), 100 * (center + radius) / (1 + prior)


def format_accuracy(accuracy: float | None, image_count: int) -> str:
    """Return, for example, "92.00% (95% interval 75.0 to 97.8, 25 images)", or "n/a" for None."""
    if accuracy is None:
        return "n/a"
    low, high = compute_interval(accuracy, image_count)
    images = format_count(image_count, "image")
    return f"{accuracy:.2f}% (95% interval {low:.1f} to {high:.1f}, {images})"

"""Grayscale morphology on (H, W) uint8 arrays, with square windows."""

import numpy as np
from numpy.typing import NDArray

type Plane = NDArray[np.uint8]


def dilate(plane: Plane, radius: int) -> Plane:
    """Return the maximum within `radius` of each pixel."""
    return _reduce_windows(np.pad(plane, radius), 2 * radius + 1, np.maximum)


def close(plane: Plane, radius: int) -> Plane:
    """Remove the dark features that are at most `2 * radius` wide. Edges and gradients remain."""
    width = 2 * radius + 1
    dilated = _reduce_windows(np.pad(plane, 2 * radius, mode="edge"), width, np.maximum)
    return _reduce_windows(dilated, width, np.minimum)


def fill_holes(plane: Plane) -> Plane:
    """Raise each dark region that has brighter pixels to its left, right, top and bottom."""
    filled = np.full_like(plane, 255)
    for axis in (0, 1):
        forward = np.maximum.accumulate(plane, axis)
        backward = np.flip(np.maximum.accumulate(np.flip(plane, axis), axis), axis)
        filled = np.minimum(filled, np.minimum(forward, backward))
    return filled


def _reduce_windows(plane: Plane, width: int, operation: np.ufunc) -> Plane:
    """Apply `operation` to each complete window, in O(log `width`) passes."""
    covered = 1
    while covered < width:
        shift = min(covered, width - covered)
        plane = operation(plane[:-shift], plane[shift:])
        plane = operation(plane[:, :-shift], plane[:, shift:])
        covered += shift
    return plane

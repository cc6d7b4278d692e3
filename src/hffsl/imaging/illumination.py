"""Separate the strokes of a photographed drawing from uneven light and sensor noise."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from hffsl.imaging.morphology import Plane, close, dilate, fill_holes

# The radius of the widest stroke, as a fraction of the longer side. Wider ones are filled shapes.
STROKE_RADIUS_FRACTION = 1 / 16
# The longer side of the subsampled images on which global properties are estimated.
SAMPLE_SIZE = 128
# The largest difference between adjacent pixels that is not an edge.
MAX_GRADIENT_STEP = 4
# The relative difference between two edge sums that decides the polarity.
MIN_EDGE_DIFFERENCE = 0.1
# The image is smoothed if the strokes' contrast is below this multiple of the noise.
MIN_SIGNAL_TO_NOISE = 12
# A stroke has at least this fraction of the strongest contrast; ruled lines have less. Light
# strokes vary more, since a dark background does not show the illumination that they receive.
MIN_DARK_STROKE_CONTRAST = 0.45
MIN_LIGHT_STROKE_CONTRAST = 0.3
# A filled shape has at least this fraction of the strokes' contrast.
MIN_FILL_CONTRAST = 0.4
# The fractions of the local stroke contrast that become white and black.
WHITE_POINT, BLACK_POINT = 0.25, 0.7
# Added to the background level before dividing by it, to limit the noise gain in deep shadows.
BACKGROUND_OFFSET = 8


def extract_strokes(gray: Image.Image) -> tuple[Image.Image, int]:
    """Return the strokes of the L image `gray` in black on white, and their contrast in levels."""
    radius = max(2, round(STROKE_RADIUS_FRACTION * max(gray.size)))
    step = math.ceil(max(gray.size) / SAMPLE_SIZE)
    is_light = _has_light_strokes(gray, radius, step)
    plane = np.asarray(ImageChops.invert(gray) if is_light else gray)
    background, depth = _subtract_background(plane, radius, step)
    if depth.max() < MIN_SIGNAL_TO_NOISE * _estimate_noise(plane, step):
        background, depth = _subtract_background(_smooth(plane), radius, step)
    if not (contrast := int(depth.max())):
        return gray, 0
    if not is_light:  # Illumination multiplies both the background and the strokes.
        depth = (depth * (255 / (background + np.float32(BACKGROUND_OFFSET)))).astype(np.uint8)
    min_contrast = MIN_LIGHT_STROKE_CONTRAST if is_light else MIN_DARK_STROKE_CONTRAST
    return Image.fromarray(_apply_soft_threshold(depth, radius, min_contrast)), contrast


def _has_light_strokes(gray: Image.Image, radius: int, step: int) -> bool:
    """Return whether removing the thin light features leaves fewer edges than removing the dark."""
    width, height = (math.ceil(side / step) for side in gray.size)
    sample = gray.resize((width, height), Image.Resampling.BOX)
    plane, radius = np.asarray(sample), math.ceil(radius / step)
    without_dark, without_light = (_sum_edges(close(p, radius)) for p in (plane, ~plane))
    if abs(without_dark - without_light) > MIN_EDGE_DIFFERENCE * (without_dark + without_light):
        return without_light < without_dark
    # Filled shapes survive both, but they skew the differences from the local mean.
    local_mean = np.asarray(sample.filter(ImageFilter.BoxBlur(2 * radius)))
    differences = plane.astype(np.float32) - local_mean
    return bool((differences * differences * differences).sum() > 0)


def _sum_edges(plane: Plane) -> int:
    """Return the total variation of `plane`, without the small steps of smooth gradients."""
    values = plane.astype(np.int16)
    steps = (np.abs(np.diff(values, axis=axis)) for axis in (0, 1))
    return sum(int(step[step > MAX_GRADIENT_STEP].sum()) for step in steps)


def _subtract_background(plane: Plane, radius: int, step: int) -> tuple[Plane, Plane]:
    """Return the background of the dark strokes in `plane`, and each pixel's depth below it."""
    background = close(plane, radius)
    sample, background_sample = plane[::step, ::step], background[::step, ::step]
    # The closing follows the peaks of the noise.
    bias = _compute_median(background_sample - sample)
    if _has_filled_shape(sample, background_sample, bias):
        background = fill_holes(background)
    return background, np.maximum(background - plane, bias) - bias


def _has_filled_shape(plane: Plane, background: Plane, noise_peak: int) -> bool:
    """Unlike a shadow, a filled shape is enclosed, has a sharp edge, and contains no strokes."""
    holes, depth = fill_holes(background) - background, background - plane
    hole_depth = int(holes.max())
    if hole_depth <= MIN_FILL_CONTRAST * int(depth.max()):
        return False
    inner_depth = int(depth[holes > hole_depth // 2].max()) - 2 * noise_peak
    has_sharp_edge = (dilate(holes, 1) - holes).max() > hole_depth // 2
    return bool(has_sharp_edge and inner_depth < WHITE_POINT * hole_depth)


def _estimate_noise(plane: Plane, step: int) -> int:
    """Return the noise's standard deviation, from the differences between adjacent pixels."""
    rows = plane[::step].astype(np.int16)
    return _compute_median(np.abs(np.diff(rows))[:, ::step])


def _compute_median(values: NDArray[np.integer]) -> int:
    """For small nonnegative `values`, this is several times faster than `np.median`."""
    return int(np.bincount(values.ravel()).cumsum().searchsorted(values.size / 2))


def _smooth(plane: Plane) -> Plane:
    """Apply a 3 x 3 binomial filter."""
    total = np.pad(plane, 1, mode="edge").astype(np.uint16)
    for _ in range(2):
        total = total[:-1] + total[1:]
        total = total[:, :-1] + total[:, 1:]
    return (total // 16).astype(np.uint8)


def _apply_soft_threshold(depth: Plane, radius: int, min_contrast: float) -> Plane:
    """Map `depth` to white and black, relative to the strongest stroke within `radius`."""
    max_depth = np.uint8(max(1, int(depth.max())))
    local_depth = dilate(depth, radius)
    reference = np.where(local_depth >= math.ceil(min_contrast * max_depth), local_depth, max_depth)
    levels = np.divide(depth, reference, dtype=np.float32)
    levels -= BLACK_POINT
    levels *= 255 / (WHITE_POINT - BLACK_POINT)
    return levels.clip(0, 255, out=levels).astype(np.uint8)

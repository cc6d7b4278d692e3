"""Scale samples of more than 8 bits to 8 bits. Files do not declare which range they use."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Samples = NDArray[Any]
type Range = tuple[float, float]

UINT16_RANGE = (0, 65535)
# 16-bit samples below this value are data of at most 14 bits.
MIN_16_BIT_PEAK = 2**14
# The count of 8-bit levels that an image must span in a standard range, or in an inferred one.
MIN_STANDARD_LEVELS = 32
MIN_INFERRED_LEVELS = 64
# A standard range may clip this fraction of the samples by more than the overshoot fraction.
MAX_CLIPPED_FRACTION = 0.01
OVERSHOOT_FRACTION = 0.1
# Hot pixels occupy at most this many rows and columns, and widen the range by this factor or more.
MAX_OUTLIER_LINES = 8
MIN_OUTLIER_FACTOR = 8
# Raster software marks missing data with the largest float32.
MIN_SENTINEL_MAGNITUDE = 1e38


def convert_to_8_bits(samples: Samples, opacity: Samples | None = None) -> Image.Image:
    """Return the (H, W, 1 or 3) `samples` as an 8-bit image. `opacity` is (H, W), from 0 to 1."""
    if samples.dtype.kind == "f" and not np.abs(samples).max() < np.float64(MIN_SENTINEL_MAGNITUDE):
        samples, is_visible = _replace_non_finite(samples)
        if not is_visible.all():
            opacity = is_visible * (1.0 if opacity is None else opacity)
    low, high = select_range(samples)
    values = samples.astype(np.result_type(samples, np.float32))
    if low or high < 1:
        values = values.clip(low, high, out=values) - low
        values /= high - low
        values *= 255
    else:
        values.clip(0, high, out=values)
        values *= 255 / high
    pixels = values.round(out=values).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if opacity is not None:
        image.putalpha(Image.fromarray((255 * opacity).round().astype(np.uint8)))
    return image


def select_range(samples: Samples) -> Range:
    """Return the values of black and white for the finite (H, W, channels) `samples`.

    This is the first of these that keeps the content: the standard range of the sample type, the
    range of the smallest sufficient bit depth, and the range of the samples themselves.
    """
    low, high = _find_bounds(samples)
    white = _get_standard_white(samples.dtype, high)
    if low == high or _fits_standard_range(samples, (low, high), white):
        return 0, white
    white = 2 ** max(8, math.floor(high).bit_length()) - 1
    if low >= 0 and 255 * (high - low) >= MIN_INFERRED_LEVELS * white:
        return 0, white
    return low, high


def _get_standard_white(dtype: np.dtype[Any], max_value: float) -> int:
    """Only uint16 has a fixed range. Other types use the smallest common one that roughly fits."""
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 65535
    candidates = (1, 255) if dtype.kind == "f" else (255,)
    return next((white for white in candidates if max_value < 2 * white), 65535)


def _fits_standard_range(samples: Samples, bounds: Range, white: int) -> bool:
    low, high = bounds
    has_contrast = 255 * (min(high, white) - max(low, 0)) >= MIN_STANDARD_LEVELS * white
    if white == 65535 and (high < MIN_16_BIT_PEAK or not has_contrast):
        return low >= 0 and high <= white and _is_converted_from_8_bits(samples, bounds)
    min_value, max_value = -OVERSHOOT_FRACTION * white, (1 + OVERSHOOT_FRACTION) * white
    if has_contrast and (low < min_value or high > max_value):
        return bool(((samples < min_value) | (samples > max_value)).mean() <= MAX_CLIPPED_FRACTION)
    return has_contrast


def _is_converted_from_8_bits(samples: Samples, bounds: Range) -> bool:
    """Such an image is really dark or faint. Converters multiply by 257 or by 256."""
    if any(bound % 257 and bound % 256 for bound in bounds):
        return False
    divisor = np.gcd.reduce(samples.astype(np.int64), axis=None)
    return bool(divisor % 257 == 0 or divisor == 256)


def _find_bounds(samples: Samples) -> Range:
    """Return the minimum and maximum of `samples`, without isolated extreme values."""
    rows = samples.reshape(len(samples), -1)
    minima, maxima = (
        [np.sort(reduce(rows, 1)), np.sort(reduce(reduce(samples, 0), 1))]
        for reduce in (np.minimum.reduce, np.maximum.reduce)
    )
    low, high = float(minima[0][0]), float(maxima[0][-1])
    count = min(MAX_OUTLIER_LINES, min(samples.shape[:2]) // 8)
    inner_low = float(min(values[count] for values in minima))
    inner_high = float(max(values[-1 - count] for values in maxima))
    if 0 < MIN_OUTLIER_FACTOR * (inner_high - inner_low) < high - low:
        return inner_low, inner_high
    return low, high


def _replace_non_finite(samples: Samples) -> tuple[Samples, NDArray[np.bool_]]:
    """Return finite samples, and the (H, W) mask of the pixels that stay visible.

    An infinity becomes the minimum or maximum, and NaN the median. Where the missing pixels are the
    background or define the shape, they become transparent instead.
    """
    is_valid = np.abs(samples) < np.float64(MIN_SENTINEL_MAGNITUDE)
    valid = samples[is_valid] if is_valid.any() else np.zeros(1, samples.dtype)
    low, high = valid.min(), valid.max()
    is_missing = ~is_valid if low == high else ~is_valid & ~np.isinf(samples)
    filled = np.where(is_missing, np.median(valid), samples.clip(low, high))
    is_transparent = is_missing.any(axis=2) & bool(low == high or is_missing.mean() > 0.5)
    return filled, ~is_transparent

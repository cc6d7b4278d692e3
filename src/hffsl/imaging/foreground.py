"""Crop a drawing to its foreground, so that the network need not learn to localize it."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# The crop size as a multiple of the foreground extent. It leaves a margin for augmentation.
MARGIN_FACTOR = 1.15
# The fraction by which the log aspect ratio of the foreground is reduced.
STRETCH_FRACTION = 0.3
# The fraction of foreground pixels that may be outside each edge, to exclude speckle noise.
OUTLIER_FRACTION = 0.003
MAX_INPUT_SIZE = 1024


def crop_to_foreground(image: Image.Image, size: int) -> Image.Image:
    """Return the foreground of `image`, centered and resized to `size` x `size` pixels.

    The background is the median gray level.
    """
    if max(image.size) > MAX_INPUT_SIZE:
        image = image.reduce(math.ceil(max(image.size) / MAX_INPUT_SIZE))
    grayscale = image if image.mode == "L" else image.convert("L")
    pixels = np.asarray(grayscale)
    darkest, lightest = int(pixels.min()), int(pixels.max())
    background = lightest
    if 2 * np.count_nonzero(pixels == lightest) <= pixels.size:  # A histogram is much slower.
        background = int(np.searchsorted(np.cumsum(grayscale.histogram()), pixels.size / 2))
    # Half the maximum contrast, so that shadows and faint ruled lines count as background.
    threshold = max(background - darkest, lightest - background) // 2
    is_foreground = (pixels < background - threshold) | (pixels > background + threshold)

    pixel_counts = (is_foreground.view(np.uint8).sum(axis, np.uint16) for axis in (0, 1))
    (left, right), (top, bottom) = map(_find_bounds, pixel_counts)
    width, height = right - left, bottom - top
    scale = MARGIN_FACTOR * max(width, height) ** (1 - STRETCH_FRACTION)
    crop_width, crop_height = scale * width**STRETCH_FRACTION, scale * height**STRETCH_FRACTION
    # The crop may extend beyond the image, so it is taken from a padded canvas.
    pad_x, pad_y = math.ceil((crop_width - width) / 2), math.ceil((crop_height - height) / 2)
    fill_color = image.getpixel(divmod(int((pixels == background).argmax()), image.width)[::-1])
    canvas = Image.new(image.mode, (width + 2 * pad_x, height + 2 * pad_y), fill_color)
    canvas.paste(image, (pad_x - left, pad_y - top))
    x, y = (canvas.width - crop_width) / 2, (canvas.height - crop_height) / 2
    box = (x, y, canvas.width - x, canvas.height - y)
    return canvas.resize((size, size), Image.Resampling.BILINEAR, box)


def _find_bounds(pixel_counts: NDArray[np.uint16]) -> tuple[int, int]:
    """Return the start and stop index of the foreground, or the full axis if there is none."""
    cumulative_counts = pixel_counts.cumsum(dtype=np.int64)
    if not (total := int(cumulative_counts[-1])):
        return 0, len(pixel_counts)
    max_outliers = int(OUTLIER_FRACTION * total)
    start, last = cumulative_counts.searchsorted((max_outliers + 1, total - max_outliers)).tolist()
    return start, last + 1

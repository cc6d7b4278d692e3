"""Normalize a drawing to black on white, whatever its background, stroke color and polarity."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from hffsl.imaging.illumination import extract_strokes

# A uniform background has one exact level in this fraction of the margin. Clipped noise has half.
MIN_UNIFORM_FRACTION = 0.6
# The margin is this fraction of the width and height, on each side.
MARGIN_FRACTION = 1 / 8
# A shadow has less than this fraction of the strokes' contrast, and fills a whole grid cell.
MAX_SHADOW_CONTRAST = 0.75
GRID_CELL_COUNT = 16
MIN_CELL_SIZE = 6
# Below this luminance contrast, the strokes may differ from the background mainly in hue.
MIN_LUMINANCE_CONTRAST = 40


def normalize_background(image: Image.Image, working_size: int, keep_color: bool) -> Image.Image:
    """Return the drawing `image` as black strokes on white. One that already is stays unchanged.

    Args:
        image: An L, RGB or CMYK image.
        working_size: A large photograph is reduced to about this many pixels on its longer side.
        keep_color: Keep the hue and saturation of colored strokes.
    """
    gray = image if image.mode == "L" else image.convert("L")
    if _is_bilevel_on_white(gray):
        return image
    factor = max(1, round(max(image.size) / working_size))
    if (uniform := _stretch_from_uniform_background(gray)) is not None:
        strokes, contrast = uniform
    else:
        strokes, contrast = extract_strokes(gray.reduce(factor))
    if image.mode == "L":
        return image if strokes is gray else strokes
    if contrast < MIN_LUMINANCE_CONTRAST:
        channels = map(extract_strokes, image.convert("RGB").reduce(factor).split())
        channel_strokes, channel_contrast = max(channels, key=lambda result: result[1])
        strokes = channel_strokes if channel_contrast > 2 * contrast else strokes
    if strokes is gray:
        return image
    return _add_stroke_color(strokes, image) if keep_color else strokes


def _is_bilevel_on_white(gray: Image.Image) -> bool:
    """A fast path. So few black pixels cannot be the majority of the margin."""
    pixels = np.asarray(gray)
    nonblack_count = np.count_nonzero(pixels)
    return bool(0.8 * pixels.size < nonblack_count == np.count_nonzero(pixels == 255))


def _stretch_from_uniform_background(gray: Image.Image) -> tuple[Image.Image, int] | None:
    """Map the background to white and the strokes to black linearly, which keeps antialiasing.

    Returns:
        The image and the strokes' original contrast, or None if there is noise or uneven light.
    """
    histogram = np.array(gray.histogram())
    x, y = (int(MARGIN_FRACTION * side) for side in gray.size)
    center = gray.crop((x, y, gray.width - x, gray.height - y))
    margin_histogram = histogram - center.histogram() if x or y else histogram
    background, levels = int(margin_histogram.argmax()), np.flatnonzero(histogram)
    if len(levels) == 1:
        return gray, 0
    if len(levels) > 2 and margin_histogram.max() < MIN_UNIFORM_FRACTION * margin_histogram.sum():
        return None
    # Levels on both sides of the background are from compression artifacts or noise.
    if levels[0] < background < levels[-1]:
        return None
    distances = np.abs(np.arange(256) - background)
    contrast = int(distances[levels].max())
    if _has_shadow(gray, (distances > 0) & (distances < MAX_SHADOW_CONTRAST * contrast)):
        return None
    if (background, contrast) == (255, 255):
        return gray, contrast
    table = (255 - 255 * distances / contrast).clip(0).round()
    return gray.point(table.astype(np.uint8).tobytes()), contrast


def _has_shadow(gray: Image.Image, is_shadow_level: NDArray[np.bool_]) -> bool:
    cell_size = max(MIN_CELL_SIZE, math.ceil(max(gray.size) / GRID_CELL_COUNT))
    mask = gray.point((is_shadow_level * np.uint8(255)).tobytes())
    # The last row and column of cells may be incomplete, and then a single pixel could fill one.
    cells = np.asarray(mask.reduce(cell_size))[
        : gray.height // cell_size, : gray.width // cell_size
    ]
    return bool((cells == 255).any())


def _add_stroke_color(strokes: Image.Image, image: Image.Image) -> Image.Image:
    """Return `strokes` in the colors of `image` without their gray component."""
    colors = image.convert("RGB").resize(strokes.size, Image.Resampling.BOX)
    red, green, blue = colors.split()
    gray_component = ImageChops.darker(red, ImageChops.darker(green, blue))
    result = ImageChops.subtract(colors, gray_component.convert("RGB"))
    result.paste("white", mask=strokes)
    return result

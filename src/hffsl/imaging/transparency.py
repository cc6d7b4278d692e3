"""Make an image opaque, without losing content that would be invisible on white."""

import numpy as np
from PIL import Image

# A single color is invisible on white from this level on, and several colors from the next.
MIN_FAINT_LEVEL = 192
MIN_INVISIBLE_LEVEL = 224
# The largest difference within a channel for which pixels count as a single color.
COLOR_TOLERANCE = 16
# Edge pixels have less than this fraction of the maximum alpha, and often other colors.
MIN_CORE_OPACITY = 0.95


def remove_transparency(image: Image.Image) -> Image.Image:
    """Return `image` in RGB, composited over white if its content is visible there.

    Otherwise a shape of a single color is drawn in black, and other content is put over black.
    """
    layer = image.convert("RGBA")
    result = _composite(layer, "white")
    # Most images have a dark pixel even in a sparse sample.
    if np.asarray(result.resize((32, 32), Image.Resampling.NEAREST)).min() >= MIN_FAINT_LEVEL // 2:
        result = _reveal_faint_content(layer, result)
    result.info = layer.info
    return result


def _reveal_faint_content(layer: Image.Image, over_white: Image.Image) -> Image.Image:
    alpha = np.asarray(layer.getchannel("A"))
    min_alpha, max_alpha = int(alpha.min()), int(alpha.max())
    if max_alpha == 0:  # The alpha channel is unused.
        return layer.convert("RGB")
    if min_alpha == max_alpha:
        return over_white
    core = Image.fromarray(alpha >= MIN_CORE_OPACITY * max_alpha)
    darkest = min(low for low, _ in _get_channel_bounds(over_white, core))
    if darkest < MIN_FAINT_LEVEL:
        return over_white
    if all(high - low <= COLOR_TOLERANCE for low, high in _get_channel_bounds(layer, core)):
        levels = [max(0, round(255 - 255 * value / max_alpha)) for value in range(256)]
        return Image.fromarray(alpha).point(levels).convert("RGB")
    return _composite(layer, "black") if darkest >= MIN_INVISIBLE_LEVEL else over_white


def _get_channel_bounds(image: Image.Image, mask: Image.Image) -> list[tuple[int, int]]:
    """Return the minimum and maximum within `mask` of the red, green and blue channels."""
    histograms = np.reshape(image.histogram(mask), (-1, 256))[:3]
    return [(int(levels[0]), int(levels[-1])) for levels in map(np.flatnonzero, histograms)]


def _composite(layer: Image.Image, background_color: str) -> Image.Image:
    result = Image.new("RGB", layer.size, background_color)
    result.paste(layer, mask=layer)
    return result

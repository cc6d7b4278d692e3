"""Synthetic images on which two implementations of a network are compared."""

import numpy as np
from PIL import Image

from hffsl.imaging.decode import Pixels, Preprocessing


def create_probe_pixels(preprocessing: Preprocessing) -> Pixels:
    """Return three different images as (3, H, W, channels) pixels from `preprocessing`."""
    fractal = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 20)
    channels = [Image.radial_gradient("L"), Image.linear_gradient("L"), fractal]
    images = [channels[0], fractal, Image.merge("RGB", channels)]
    return np.stack([*map(preprocessing.decode, images)])

"""Augmented copies of support images, which imitate other distances and lighting."""

import math
import zlib

import numpy as np
from PIL import Image, ImageChops, ImageEnhance, ImageStat

from hffsl.imaging.decode import Pixels

MIN_AREA_FRACTION = 0.25
MAX_ASPECT_RATIO = 4 / 3
MAX_JITTER = 0.3


def augment_images(pixels: Pixels, copy_index: int) -> Pixels:
    """Return the copy `copy_index` of each of the (N, H, W, channels) `pixels`.

    Copy 0 is the image itself. Any other is a random crop, with a random flip, brightness and
    contrast, which depend only on the image and on `copy_index`.
    """
    if not copy_index:
        return pixels
    return np.stack([_augment_image(image, copy_index) for image in pixels])


def measure_detail(pixels: Pixels) -> float:
    """Return the fraction of one image's detail under 8 pixels that is lost at half its size.

    It is about 0.3 for a sharp photo, and 0.1 for one that was enlarged four times.
    """
    image = Image.fromarray(pixels.squeeze()).convert("L")
    fine, coarse = (
        ImageStat.Stat(ImageChops.difference(image, image.reduce(factor).resize(image.size))).mean[
            0
        ]
        for factor in (2, 8)
    )
    return fine / coarse if coarse else 0


def _augment_image(pixels: Pixels, copy_index: int) -> Pixels:
    generator = np.random.default_rng([zlib.crc32(pixels.tobytes()), copy_index])
    image = Image.fromarray(pixels.squeeze())
    side = image.width * math.sqrt(generator.uniform(MIN_AREA_FRACTION, 1))
    stretch = MAX_ASPECT_RATIO ** generator.uniform(-0.5, 0.5)
    width, height = min(image.width, side * stretch), min(image.height, side / stretch)
    left, top = generator.uniform(0, [image.width - width, image.height - height])
    image = image.resize(
        image.size, Image.Resampling.BICUBIC, (left, top, left + width, top + height)
    )
    if generator.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(1 + generator.uniform(-MAX_JITTER, MAX_JITTER))
    return np.asarray(image).reshape(pixels.shape)

"""Samples of more than 8 bits keep their content, in any range."""

import numpy as np
import pytest
from PIL import Image

from hffsl.imaging.intensity import convert_to_8_bits
from tests.support.images import make_drawing

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PIXELS = np.asarray(make_drawing("a", 0).resize((96, 96), Image.Resampling.BILINEAR))


def make_samples(dtype, black, white):
    values = black + (white - black) * (PIXELS / 255)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def convert(samples):
    return np.asarray(convert_to_8_bits(samples[..., None])).astype(int)


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i4", "f4"])
@pytest.mark.parametrize("bit_depth", [8, 10, 11, 12, 13, 14, 16])
def test_convert_restores_8_bit_levels_from_each_bit_depth(bit_depth, dtype):
    max_value = 2**bit_depth - 1
    samples = make_samples(dtype, max_value * 40 / 255, max_value * 220 / 255)
    assert np.abs(convert(samples) - make_samples("u1", 40, 220)).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("u2", 100, 120),
        ("u2", 40000, 40500),
        ("i2", -1000, 60),
        ("i2", -32768, 32767),
        ("i4", 2**30, 2**30 + 255),
        ("u4", 0, 2**32 - 1),
        ("f2", -1, 1),
        ("f4", -20, -3),
        ("f4", 0, 1e-9),
        ("f4", 0, 1.9),
        ("f4", 1.2, 1.9),
        ("f4", 300, 340),
        ("f4", -1e30, 1e30),
        ("f8", 1e9, 1e9 + 1),
    ],
)
def test_convert_stretches_narrow_negative_or_nonstandard_range(dtype, black, white):
    assert np.abs(convert(make_samples(dtype, black, white)) - PIXELS).max() <= 7


@pytest.mark.parametrize(
    ("samples", "white"),
    [
        (make_samples("u2", 9000, 30000), 65535),
        (make_samples("u2", 5, 30) * 257, 65535),
        (make_samples("u2", 5, 30) * 256, 65535),
        (make_samples("f4", 0.3, 0.6), 1),
        (make_samples("f4", -0.05, 1.05), 1),
        (make_samples("f4", 10, 90), 255),
    ],
)
def test_convert_keeps_standard_range_that_shows_content(samples, white):
    expected = (samples.astype(np.float32) * (255 / white)).round().clip(0, 255)
    assert (convert(samples) == expected).all()


@pytest.mark.parametrize(
    ("dtype", "white", "outlier", "expected_level"),
    [
        ("f4", 1, np.nan, 255),
        ("f4", 1, np.inf, 255),
        ("f2", 1, -np.inf, 0),
        ("f4", 1, np.finfo("f4").min, 255),
        ("f4", 1, -9999, 0),
        ("f4", 1, 1e20, 255),
        ("u2", 1023, 65535, 255),
    ],
)
def test_convert_confines_outlier_to_its_pixel(dtype, white, outlier, expected_level):
    samples, expected = make_samples(dtype, 0, white), PIXELS.copy()
    samples[0, 0], expected[0, 0] = outlier, expected_level
    assert (convert(samples) == expected).all()


@pytest.mark.parametrize("is_missing", [PIXELS == 255, PIXELS < 128], ids=["background", "strokes"])
def test_convert_makes_nan_transparent_where_it_defines_shape(is_missing):
    samples = np.where(is_missing, np.nan, 1).astype("f4")
    assert (convert(samples)[..., 1] == 255 * ~is_missing).all()

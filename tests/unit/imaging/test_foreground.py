"""`image.fit: ink` crops to the foreground, so the result is independent of its position."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from hffsl.imaging.decode import Preprocessing
from hffsl.imaging.foreground import crop_to_foreground
from tests.support.images import encode_image, make_drawing

FOREGROUND_CROP = Preprocessing(32, color=False, fit="ink", normalize_background=False)
DRAWING = make_drawing("a", 0).resize((192, 192))


def paste_on_canvas(canvas_size, offset):
    canvas = Image.new("L", canvas_size, 255)
    canvas.paste(DRAWING, offset)
    return canvas


def compute_mean_difference(first, second):
    return np.abs(first.astype(int) - second).mean()


def test_decode_of_different_drawing_exceeds_tolerances_of_this_module():
    assert (
        compute_mean_difference(
            FOREGROUND_CROP.decode(DRAWING), FOREGROUND_CROP.decode(make_drawing("b", 0))
        )
        > 30
    )


@pytest.mark.parametrize(("size", "offset"), [((900, 300), (650, 20)), ((200, 700), (0, 500))])
def test_decode_is_invariant_to_foreground_position(size, offset):
    pixels = FOREGROUND_CROP.decode(paste_on_canvas(size, offset))
    assert compute_mean_difference(pixels, FOREGROUND_CROP.decode(DRAWING)) == 0


def test_decode_ignores_speckle_noise_in_large_jpeg():
    canvas = paste_on_canvas((800, 600), (500, 100))
    canvas.paste(0, (20, 570, 22, 572))
    content = encode_image(canvas.resize((4000, 3000)), "JPEG")
    assert (
        compute_mean_difference(FOREGROUND_CROP.decode(content), FOREGROUND_CROP.decode(DRAWING))
        < 8
    )


def test_decode_detects_light_foreground_on_dark_background():
    pixels = FOREGROUND_CROP.decode(ImageOps.invert(DRAWING))
    assert compute_mean_difference(255 - pixels, FOREGROUND_CROP.decode(DRAWING)) < 1


def test_decode_pads_foreground_at_border_with_background_color():
    cropped = DRAWING.crop(ImageOps.invert(DRAWING).getbbox())
    pixels = replace(FOREGROUND_CROP, color=True).decode(
        ImageOps.colorize(cropped, "navy", "khaki")
    )
    assert (pixels[[0, -1]] == (240, 230, 140)).all()


@pytest.mark.parametrize("rotation_count", [1, 2, 3])
def test_decode_commutes_with_rotation(rotation_count):
    pixels = FOREGROUND_CROP.decode(DRAWING.rotate(90 * rotation_count))
    assert (
        compute_mean_difference(pixels, np.rot90(FOREGROUND_CROP.decode(DRAWING), rotation_count))
        < 0.5
    )


@pytest.mark.parametrize("size", [(1, 1), (50, 30), (5000, 1)])
def test_crop_to_foreground_keeps_uniform_image_uniform(size):
    assert crop_to_foreground(Image.new("L", size, 200), 32).getcolors() == [(32 * 32, 200)]


@pytest.mark.parametrize("color", [False, True])
def test_decode_with_two_resize_modes_concatenates_channels(color):
    content = encode_image(paste_on_canvas((500, 300), (250, 20)))
    crop, pad, combined = (Preprocessing(32, color, fit) for fit in ("ink", "pad", "ink+pad"))
    pixels = combined.decode(content)
    assert pixels.shape == combined.shape
    assert (pixels == np.dstack([crop.decode(content), pad.decode(content)])).all()

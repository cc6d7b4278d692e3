"""With `ink` in `image.fit`, a drawing on any background decodes like its black-on-white form."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from hffsl.imaging.decode import Preprocessing
from tests.support.images import encode_image, make_drawing

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PREPROCESSING = Preprocessing(32, color=False, fit="ink+pad")
RELEASED_PREPROCESSING = replace(PREPROCESSING, normalize_background=False)
DRAWING = make_drawing("a", 0).resize((96, 96), Image.Resampling.NEAREST)
ANTIALIASED_DRAWING = make_drawing("a", 0).resize((100, 100), Image.Resampling.BILINEAR)
Y, X = np.mgrid[-1:1:96j, -1:1:96j]
ILLUMINATIONS = {
    "even": np.ones_like(X),
    "gradient": 0.7 + 0.3 * X,
    "vignette": 1 - 0.3 * (X**2 + Y**2),
    "hard shadow": np.where(X + 0.4 * Y > 0.1, 0.55, 1),
    "central shadow": 1 - 0.5 * np.exp(-4 * (X**2 + Y**2)),
}
# The background color and the stroke color.
COLORS = {
    "white": (255, 0),
    "gray": (200, 40),
    "pencil": (210, 130),
    "blue on yellow": ((240, 225, 130), (30, 50, 170)),
    "chalk": ((40, 70, 50), (230, 230, 230)),
    "inverted": (0, 255),
}
TOLERANCE = 6


def render(drawing, background, stroke, illumination=ILLUMINATIONS["even"], noise=0):
    weights = np.asarray(drawing)[..., None] / 255
    values = (weights * background + (1 - weights) * stroke) * illumination[..., None]
    values += np.random.default_rng(0).normal(0, noise, values.shape)
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8).squeeze())


def compute_difference(image, expected=DRAWING):
    return np.abs(
        PREPROCESSING.decode(image) - RELEASED_PREPROCESSING.decode(expected).astype(int)
    ).mean()


def make_disk():
    disk = Image.new("L", DRAWING.size, 255)
    ImageDraw.Draw(disk).ellipse((20, 20, 75, 75), fill=0)
    return disk


def test_other_drawing_exceeds_tolerance():
    assert compute_difference(make_drawing("b", 0)) > 4 * TOLERANCE


@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize(
    "image",
    [
        DRAWING.convert("1"),
        ANTIALIASED_DRAWING,
        ANTIALIASED_DRAWING.convert("RGB"),
        ImageOps.expand(DRAWING, 3, fill=0),
        ImageOps.expand(Image.new("L", (80, 80)), 10, fill=255),
    ],
    ids=["bilevel", "antialiased", "rgb", "framed", "mostly black"],
)
def test_black_on_white_keeps_exact_pixels(image, color):
    pixels = replace(PREPROCESSING, color=color).decode(image)
    assert (pixels == replace(RELEASED_PREPROCESSING, color=color).decode(image)).all()


@pytest.mark.parametrize("colors", COLORS)
def test_uniform_background_decodes_exactly_like_white(colors):
    assert compute_difference(render(DRAWING, *COLORS[colors])) == 0


def test_inverted_antialiased_drawing_decodes_exactly_like_original():
    assert compute_difference(ImageOps.invert(ANTIALIASED_DRAWING), ANTIALIASED_DRAWING) == 0


@pytest.mark.parametrize("noise", [0, 5])
@pytest.mark.parametrize("illumination", ILLUMINATIONS)
@pytest.mark.parametrize("colors", COLORS)
def test_uneven_light_and_noise_are_removed(colors, illumination, noise):
    image = render(DRAWING, *COLORS[colors], ILLUMINATIONS[illumination], noise)
    assert compute_difference(image) < TOLERANCE


def test_strong_noise_is_removed():
    assert compute_difference(render(DRAWING, 180, 80, noise=18)) < TOLERANCE


def test_strokes_with_luminance_of_background_are_found_by_hue():
    assert compute_difference(render(DRAWING, (60, 160, 60), (240, 70, 60), noise=3)) < TOLERANCE


def test_large_jpeg_is_normalized():
    photo = render(DRAWING, *COLORS["blue on yellow"], ILLUMINATIONS["gradient"])
    photo = photo.resize((2000, 2000), Image.Resampling.NEAREST)
    assert compute_difference(encode_image(photo, "JPEG")) < TOLERANCE


@pytest.mark.parametrize("colors", ["gray", "chalk"])
def test_filled_shape_is_not_taken_for_shadow(colors):
    image = render(make_disk(), *COLORS[colors], ILLUMINATIONS["gradient"], noise=3)
    assert compute_difference(image, make_disk()) < TOLERANCE


def test_color_model_keeps_stroke_color_on_white():
    image = render(DRAWING, (240, 230, 140), (200, 0, 0), ILLUMINATIONS["even"])
    pixels = Preprocessing(32, color=True, fit="ink").decode(image).reshape(-1, 3).tolist()
    assert (min(pixels), pixels[0]) == ([200, 0, 0], [255, 255, 255])


@pytest.mark.parametrize("size", [(1, 3), (3, 1), (2, 2), (3000, 1), (2, 700)])
def test_noise_of_any_size_is_decoded(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    assert PREPROCESSING.decode(Image.fromarray(pixels)).shape == PREPROCESSING.shape


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
def test_other_resize_modes_keep_background_and_manifest_fields(fit):
    preprocessing = Preprocessing(32, color=False, fit=fit)
    assert preprocessing.decode(render(DRAWING, 200, 40))[0, 0] == 200
    assert preprocessing.to_manifest() == {"size": 32, "color": False, "fit": fit}


def test_manifest_without_field_keeps_background():
    stored = Preprocessing.from_manifest({"size": 32, "color": False, "fit": "ink+pad"})
    assert (stored.decode(render(DRAWING, 200, 40))[0, 0] == 200).all()
    assert Preprocessing.from_manifest(stored.to_manifest()) == stored
    assert Preprocessing.from_manifest(PREPROCESSING.to_manifest()) == PREPROCESSING

import numpy as np
import pytest
from PIL import Image

from hffsl.evaluation.alignment import compare_images, get_min_correlation
from hffsl.imaging.decode import Preprocessing
from tests.support.images import encode_image, make_photo

COPIES = {
    "resized": lambda image: image.resize((70, 70)),
    "re-saved": lambda image: encode_image(image, "JPEG", quality=85, subsampling=0),
    "cropped at the center": lambda image: image.crop((9, 9, 87, 87)),
    "cropped at a corner": lambda image: image.crop((0, 18, 76, 96)),
    "cropped on one side": lambda image: image.crop((0, 0, 78, 96)),
}


def is_match(first, second, fit="stretch"):
    preprocessing = Preprocessing(128, color=True, fit=fit)
    [correlation] = compare_images(*(preprocessing.decode(x)[None] for x in (first, second)))
    return correlation >= get_min_correlation(preprocessing)


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("change", COPIES)
def test_compare_images_matches_copy_in_either_order(change, fit):
    original = make_photo("a", 0)
    assert is_match(original, COPIES[change](original), fit)
    assert is_match(COPIES[change](original), original, fit)


@pytest.mark.parametrize(
    "other",
    [make_photo("a", 1), make_photo("a", 0).rotate(5), make_photo("a", 0).crop((0, 0, 40, 40))],
    ids=["same class", "rotated", "small part"],
)
def test_compare_images_rejects_other_view(other):
    assert not is_match(make_photo("a", 0), other)


def test_compare_images_gives_zero_for_uniform_images():
    pixels = np.asarray(Image.new("RGB", (32, 32), "gray"))[None]
    assert compare_images(pixels, pixels).tolist() == [0]

import numpy as np
import pytest
from PIL import ImageEnhance, ImageFilter, ImageOps

from hffsl.auditing.quality import find_low_quality, measure_images
from tests.support.images import make_drawing, make_photo

DEFECTS = {
    "blurry": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "underexposed": lambda image: ImageEnhance.Brightness(image).enhance(0.15),
    "overexposed": lambda image: ImageEnhance.Brightness(image).enhance(2.2),
}
PHOTOS = [make_photo(str(index), 0) for index in range(9)]


def find_causes(images):
    rows, causes, _ = find_low_quality(measure_images(np.stack([np.atleast_3d(x) for x in images])))
    return dict(zip(rows.tolist(), causes, strict=True))


@pytest.mark.parametrize("cause", DEFECTS)
def test_find_low_quality_names_cause(cause):
    assert find_causes([DEFECTS[cause](PHOTOS[0]), *PHOTOS[1:]]) == {0: cause}


@pytest.mark.parametrize("cause", ["blurry", "underexposed"])
def test_find_low_quality_accepts_defect_that_every_image_has(cause):
    assert find_causes([*map(DEFECTS[cause], PHOTOS)]) == {}


def test_find_low_quality_accepts_white_backgrounds():
    product = ImageOps.expand(PHOTOS[0].crop((0, 0, 40, 40)), 28, "white")
    assert find_causes([product, *PHOTOS]) == {}
    assert find_causes([make_drawing(str(index), 0) for index in range(20)]) == {}

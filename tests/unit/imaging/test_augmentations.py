import numpy as np
import pytest
from PIL import Image

from hffsl.imaging.augmentations import augment_images, measure_detail


@pytest.mark.parametrize("channel_count", [1, 3])
def test_copy_depends_only_on_image_and_index(channel_count):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, channel_count), np.uint8)
    copies = [augment_images(pixels, index) for index in range(4)]
    assert np.array_equal(copies[0], pixels)
    assert {copy.shape for copy in copies} == {pixels.shape}
    assert len({copy.tobytes() for copy in copies}) == 4
    assert np.array_equal(augment_images(pixels[2:], 3), copies[3][2:])


def test_measure_detail_is_low_for_enlarged_and_blank_images():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8))
    enlarged = noise.resize((16, 16)).resize(noise.size)
    assert measure_detail(np.asarray(enlarged)) < 0.2 < measure_detail(np.asarray(noise))
    assert measure_detail(np.zeros((64, 64, 3), np.uint8)) == 0

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from hffsl.imaging.morphology import close, dilate, fill_holes

PLANE = np.random.default_rng(0).integers(0, 256, (23, 17), np.uint8)


@pytest.mark.parametrize("radius", [1, 2, 5, 20])
def test_dilate_and_close_match_literal_windows(radius):
    window = (2 * radius + 1,) * 2
    dilated = sliding_window_view(np.pad(PLANE, 2 * radius, mode="edge"), window).max((2, 3))
    assert (dilate(PLANE, radius) == dilated[radius:-radius, radius:-radius]).all()
    assert (close(PLANE, radius) == sliding_window_view(dilated, window).min((2, 3))).all()


def test_fill_holes_raises_only_enclosed_regions():
    expected = np.full((12, 12), 200, np.uint8)
    expected[:3, :5] = 90
    plane = expected.copy()
    plane[6:10, 6:10] = 10
    assert (fill_holes(plane) == expected).all()

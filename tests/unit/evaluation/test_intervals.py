import pytest
from scipy.stats import binomtest

from hffsl.evaluation.intervals import compute_interval, format_accuracy


@pytest.mark.parametrize(("hit_count", "image_count"), [(0, 1), (23, 25), (25, 25), (500, 9000)])
def test_compute_interval_matches_scipy(hit_count, image_count):
    expected = binomtest(hit_count, image_count).proportion_ci(method="wilson")
    interval = compute_interval(100 * hit_count / image_count, image_count)
    assert interval == pytest.approx([100 * expected.low, 100 * expected.high], abs=0.01)


def test_format_accuracy_gives_interval_and_image_count():
    assert format_accuracy(92, 25) == "92.00% (95% interval 75.0 to 97.8, 25 images)"
    assert format_accuracy(None, 0) == "n/a"

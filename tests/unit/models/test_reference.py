import pytest

from hffsl.models.reference import Summary, is_drifting

REFERENCE = Summary(500, 0.9, 0.02, 0.1)


@pytest.mark.parametrize(
    ("recent", "reference", "expected"),
    [
        pytest.param(Summary(200, 0.7, 0.05, 0.1), REFERENCE, True, id="lower scores"),
        pytest.param(Summary(200, 0.9, 0.02, 0.4), REFERENCE, True, id="more unknown images"),
        pytest.param(Summary(500, 0.85, 0.02, 0.15), REFERENCE, False, id="small change"),
        pytest.param(Summary(200, 1, 0, 0), REFERENCE, False, id="improvement"),
        pytest.param(Summary(200, 0.9, 0.02, 0.2), Summary(5, 0.9, 0.02, 0), False, id="noise"),
        pytest.param(Summary(29, 0.1, 0, 1), REFERENCE, None, id="few predictions"),
        pytest.param(REFERENCE, None, None, id="no reference"),
    ],
)
def test_is_drifting(recent, reference, expected):
    assert is_drifting(recent, reference) is expected

import pandas as pd
import pytest

from hffsl.studies.definitions.sensitivity import PUBLISHED_TOP1, identify_dataset


@pytest.mark.parametrize(
    ("class_counts", "expected_top1"),
    [((3856, 2636, 0), 82.39), ((522, 410, 68), 9.36), ((50, 410, 0), None)],
)
def test_published_top1_is_plotted_only_for_its_dataset(class_counts, expected_top1):
    results = pd.DataFrame([class_counts], columns=["classes.base", "classes.novel", "classes.val"])
    assert PUBLISHED_TOP1.get(identify_dataset(results.astype(float))) == expected_top1

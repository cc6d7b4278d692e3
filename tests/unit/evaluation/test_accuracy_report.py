import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from hffsl.evaluation.accuracy_report import AccuracyReport
from hffsl.evaluation.learning_curve import rank_classes_by_need


def make_report(rows):
    table = pd.DataFrame(rows, columns=["label", "predicted", "score"])
    return AccuracyReport(table.assign(rank=(table["label"] != table["predicted"]).astype(int)))


LABELS = st.sampled_from(["a", "b", "NA", "007"])
ROWS = [("a", "a", 0.99), ("a", "b", 0.55), ("b", "b", 0.85), ("c", "b", 0.1), ("c", "b", 0.1)]


@given(st.lists(st.tuples(LABELS, LABELS, st.floats(0, 1)), min_size=1, max_size=30))
def test_per_class_matches_scikit_learn(rows):
    table = make_report(rows).per_class
    true, predicted, _ = zip(*rows, strict=True)
    precision, recall, _, counts = precision_recall_fscore_support(
        true, predicted, labels=table["label"], average=None, zero_division=float("nan")
    )
    assert table["precision"].tolist() == pytest.approx(100 * precision, nan_ok=True)
    assert table["recall"].tolist() == pytest.approx(100 * recall)
    assert table["image_count"].tolist() == counts.tolist()
    assert table["recall"].is_monotonic_increasing


def test_report_lists_confusions_coverage_and_calibration():
    report = make_report(ROWS)
    assert (report.top1, report.top5, report.image_count) == (40, 100, 5)
    assert report.confused_pairs.to_numpy().tolist() == [["c", "b", 2], ["a", "b", 1]]
    assert report.per_class["confused_with"].tolist() == ["b", "b", ""]
    coverage = report.coverage.set_index("min_score")
    assert coverage.loc[[0, 0.6, 0.99]].to_numpy().tolist() == [[100, 40], [40, 100], [20, 100]]
    assert report.calibration.iloc[0].tolist() == pytest.approx([10, 0, 2])
    assert report.calibration_error == pytest.approx((1 + 55 + 15 + 20) / 5)


@pytest.mark.parametrize("rows", [ROWS, []])
def test_to_dict_is_strict_json(rows):
    content = json.loads(json.dumps(make_report(rows).to_dict(), allow_nan=False))
    assert content["image_count"] == len(rows)


def test_rank_classes_by_need_prefers_few_images_and_omits_perfect_classes():
    samples = pd.DataFrame({"label": ["a"] * 2 + ["b"] * 2 + ["c"] * 50})
    assert rank_classes_by_need(make_report(ROWS).per_class, samples)["label"].tolist() == [
        "a",
        "c",
    ]
    assert rank_classes_by_need(make_report(ROWS[:1]).per_class, samples).empty

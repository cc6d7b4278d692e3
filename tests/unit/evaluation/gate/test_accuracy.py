import numpy as np
import pandas as pd
import pytest

from hffsl.config.schema import PromoteParams
from hffsl.evaluation.gate import accuracy
from hffsl.evaluation.gate.decision import evaluate_gate
from hffsl.evaluation.gate.results import VersionResults

CHAMPION_CLASSES = tuple("abcdefghij")


def make_results(error_count, query_count, predicted_label="b", classes=CHAMPION_CLASSES):
    """The first `error_count` queries of the first class are predicted as `predicted_label`.

    Each other class has one unscored image.
    """
    beaten_by = [[predicted_label]] * error_count + [[]] * (query_count - error_count)
    rows = [(str(i), classes[0], len(higher), higher) for i, higher in enumerate(beaten_by)]
    rows += [(label.lower(), label, -1, None) for label in classes[1:]]
    results = pd.DataFrame(rows, columns=["digest", "label", "rank", "beaten_by"])
    columns = {"turns": 0, "role": "novel", "arrival": 0, "query": results["rank"] >= 0}
    return VersionResults(list(classes), results.assign(**columns))


def run_gate(candidate, champion, earlier=None, **settings):
    def load_inspector():
        pytest.fail("unchanged data needs no network")

    params = PromoteParams(**settings)
    return evaluate_gate(candidate, champion, earlier or {}, load_inspector, params)


def check_new_classes(candidate, champion, tolerance=5):
    growth = len(candidate.classes) / len(champion.classes) - 1
    pairs = accuracy.pair_results(candidate, champion)
    return accuracy.check_new_class_errors(pairs, growth, tolerance)


def test_gate_blocks_significant_regression_and_reports_metrics():
    decision = run_gate(make_results(200, 1000), make_results(100, 1000))
    assert decision.describe() == (
        "novel top-1 80.00% (95% interval 77.4 to 82.4, 1,000 images) against 90.00% for the "
        "champion ['a' fails on 100 of 1,000 images]: "
        "revert the last changes to params.yaml or data/"
    )
    assert decision.metrics == {"images": 1000, "top1": 80, "champion_top1": 90}


def test_gate_passes_regression_within_tolerance():
    candidate, champion = make_results(1080, 10000), make_results(1000, 10000)
    assert run_gate(candidate, champion, tolerance=1).passed
    assert not run_gate(candidate, champion, tolerance=0).passed


def test_gate_blocks_losses_that_add_up_since_an_earlier_champion():
    best, champion, candidate = (make_results(count, 10000) for count in (1000, 1100, 1200))
    assert run_gate(champion, best).passed
    assert run_gate(candidate, champion).passed
    decision = run_gate(candidate, champion, {"version 1": best})
    assert not decision.passed
    assert "against 90.00% for version 1" in decision.describe()


@pytest.mark.parametrize(
    ("error_count", "query_count", "expected"),
    [(1, 1, True), (3, 3, True), (2, 10, True), (8, 8, False)],
)
def test_gate_passes_regression_only_if_insignificant(error_count, query_count, expected):
    decision = run_gate(make_results(error_count, query_count), make_results(0, query_count))
    assert decision.passed == expected


def test_gate_blocks_at_most_two_percent_of_equally_accurate_candidates():
    champion, random = make_results(20, 100), np.random.default_rng(0)
    digests, pass_count = champion.results["digest"].to_numpy(), 0
    for _ in range(100):
        shuffled = [*random.permutation(digests[:100]), *digests[100:]]
        candidate = champion._replace(results=champion.results.assign(digest=shuffled))
        pass_count += run_gate(candidate, champion).passed
    assert pass_count >= 98


def test_check_new_class_errors_names_the_class_that_takes_the_images():
    champion, classes = make_results(0, 1000), (*CHAMPION_CLASSES, "new")
    assert check_new_classes(make_results(40, 1000, "new", classes), champion).passed
    check = check_new_classes(make_results(300, 1000, "new", classes), champion)
    assert not check.passed
    assert check.evidence == {"new": "takes 300 images"}


def test_check_new_class_errors_allows_double_error_count_for_double_class_count():
    champion = make_results(200, 1000)
    classes = [*CHAMPION_CLASSES, *(f"{name}2" for name in CHAMPION_CLASSES)]
    candidate = make_results(400, 1000, "a2", classes)
    candidate.results.loc[:199, "beaten_by"] = make_results(200, 200).results["beaten_by"][:200]
    assert check_new_classes(candidate, champion).passed
    candidate = candidate._replace(classes=[*CHAMPION_CLASSES, "a2"])
    assert not check_new_classes(candidate, champion).passed


def test_pair_results_counts_rank_beyond_stored_negative_classes_as_error():
    candidate = make_results(100, 100, "new", (*CHAMPION_CLASSES, "new"))
    assert accuracy.pair_results(candidate, make_results(0, 100))["correct"].all()
    candidate.results.loc[:99, "rank"] = 50
    assert not accuracy.pair_results(candidate, make_results(0, 100))["correct"].any()


def test_pair_results_omits_relabeled_images():
    candidate = make_results(0, 100)
    candidate.results.loc[:2, "label"] = "b"
    assert len(accuracy.pair_results(candidate, make_results(0, 100))) == 97


def test_pair_results_pairs_changed_files_within_their_class():
    candidate = make_results(60, 100)
    candidate.results.loc[:99, "digest"] += " as JPEG"
    pairs = accuracy.pair_results(candidate, make_results(10, 80))
    assert (len(pairs), pairs["correct"].sum(), pairs["correct_reference"].sum()) == (80, 20, 70)


def test_gate_blocks_novel_regression_despite_many_base_queries():
    candidate = make_results(30, 5000)
    candidate.results.loc[30:, "role"] = "base"
    assert not run_gate(candidate, make_results(0, 5000)).passed


@pytest.mark.parametrize(("error_count", "expected"), [(0, True), (50, False)])
def test_gate_passes_renamed_classes_unless_accuracy_regresses(error_count, expected):
    candidate, champion = make_results(error_count, 100, "A", "AB"), make_results(0, 100, "", "ab")
    assert run_gate(candidate, champion).passed == expected


@pytest.mark.parametrize(
    ("class_count", "removed_count", "expected"),
    [(3, 2, False), (10, 2, True), (10, 3, False), (200, 10, True), (200, 11, False)],
)
def test_gate_blocks_removal_of_over_five_percent_and_over_two_classes(
    class_count, removed_count, expected
):
    classes = [f"class {index}" for index in range(class_count)]
    candidate = make_results(0, 10, classes=classes[:-removed_count])
    assert run_gate(candidate, make_results(0, 10, classes=classes)).passed == expected


def test_gate_counts_a_class_and_its_rotations_as_one():
    candidate, champion = make_results(0, 10, classes="abc"), make_results(0, 10, classes="abcd")
    rotations = [f"{name}@{angle}" for name in "abcd" for angle in (90, 180, 270)]
    released = champion.results.drop(columns="query")
    decision = run_gate(candidate, VersionResults([*"abcd", *rotations], released))
    assert "1 of the champion's 4 classes removed" in decision.describe()


def test_description_fits_in_an_mlflow_tag_for_any_class_names():
    classes = [f"{index} {'x' * 1000}" for index in range(100)]
    decision = run_gate(make_results(0, 10, classes=classes[:2]), make_results(0, 10, "", classes))
    assert "and 93 more]" in decision.describe()
    assert len(decision.describe()) < 1200


@pytest.mark.parametrize(
    ("error_count", "query_count", "expected"),
    [(100, 100, False), (88, 100, False), (75, 100, True), (9, 10, False), (2, 3, True)],
)
def test_check_above_chance_fails_only_with_enough_images(error_count, query_count, expected):
    assert accuracy.check_above_chance(make_results(error_count, query_count)).passed == expected

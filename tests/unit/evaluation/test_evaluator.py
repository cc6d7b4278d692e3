import pandas as pd
import pytest
import torch

from hffsl.evaluation.evaluator import EvaluationReport
from hffsl.models.calibration import Calibration
from hffsl.models.heads.cosine import CosineHead
from hffsl.training.ranking import score_queries
from hffsl.training.tasks import TaskResult


def make_report(hit_counts):
    """Each role in `hit_counts` has one class and 10 queries, of which that many are correct."""
    roles, weights = ["base", "novel"], torch.eye(2)
    rows = [(role, index < count) for role, count in hit_counts.items() for index in range(10)]
    labels = torch.tensor([roles.index(role) for role, _ in rows])
    predicted = labels.where(torch.tensor([is_correct for _, is_correct in rows]), 1 - labels)
    queries = pd.DataFrame([(role, role) for role, _ in rows], columns=["role", "label"])
    task = TaskResult(
        queries, roles, score_queries(weights[predicted], labels, CosineHead(weights.numpy()))
    )
    return EvaluationReport(task, task, task, Calibration(scale=1), {}, pd.Series())


@pytest.mark.parametrize(
    ("hit_counts", "expected_metric", "expected_score"),
    [
        ({"base": 6, "novel": 3}, 40, 0.4),
        ({"base": 0, "novel": 0}, 0, 0),
        ({"novel": 3}, None, 0.3),
    ],
    ids=["both roles", "no correct query", "no base queries"],
)
def test_report_gives_harmonic_mean_over_roles(hit_counts, expected_metric, expected_score):
    report = make_report(hit_counts)
    assert report.get_metrics()["harmonic_mean"] == expected_metric
    assert report.compute_selection_score() == pytest.approx(expected_score)

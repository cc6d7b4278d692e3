from itertools import combinations

import numpy as np
import pytest
import torch

from hffsl.evaluation.metrics import (
    compute_auroc,
    compute_calibration_error,
    compute_subset_accuracy,
)
from hffsl.models.heads.cosine import CosineHead
from hffsl.training.ranking import score_queries
from tests.support.models import make_scoring_task


@pytest.mark.parametrize("class_count", [2, 4, 7])
def test_subset_accuracy_equals_mean_over_all_class_subsets(class_count):
    embeddings, labels, weights = make_scoring_task(40, 7)
    hits = [
        cosines[label] > cosines[list(negative_classes)].max()
        for cosines, label in zip((embeddings @ weights.T).numpy(), labels.tolist(), strict=True)
        for negative_classes in combinations(set(range(7)) - {label}, class_count - 1)
    ]
    scores = score_queries(embeddings, labels, CosineHead(weights.numpy()))
    assert compute_subset_accuracy(scores, class_count) == pytest.approx(100 * np.mean(hits))


def test_auroc_equals_fraction_of_concordant_pairs():
    positives, negatives = torch.tensor([1.0, 2, 2, 5]), torch.tensor([0.0, 2, 3])
    pair_scores = [float(a > b) + float(a == b) / 2 for a in positives for b in negatives]
    assert compute_auroc(positives, negatives) == pytest.approx(np.mean(pair_scores))


def test_calibration_error_weights_bins_by_query_count():
    confidence = np.array([1, 1, 1, 0.5, 0.5], np.float32)
    is_correct = np.array([True, True, False, True, True])
    error = compute_calibration_error(confidence, is_correct)
    assert error == pytest.approx(3 / 5 * 1 / 3 + 2 / 5 * 1 / 2)

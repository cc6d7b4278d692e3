import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from hffsl.evaluation.calibration import calibrate, measure_queries
from hffsl.models.calibration import Calibration
from hffsl.models.heads.cosine import CosineHead
from hffsl.training.ranking import score_queries
from tests.support.models import make_scoring_task

INITIAL_SCALE = 7


def run_calibration(embeddings, labels, weights, unknown_fraction=0.2):
    head = CosineHead(weights.numpy())
    scores = score_queries(embeddings, labels, head)
    return calibrate(
        measure_queries(embeddings, scores, head), head, INITIAL_SCALE, unknown_fraction
    )[:2]


def sample_queries(weights, labels, noise_std):
    return normalize(weights[labels] + noise_std * torch.randn(len(labels), weights.shape[1]))


def test_calibrate_recovers_scale_that_generated_labels():
    embeddings, _, weights = make_scoring_task(6000, 30)
    labels = torch.multinomial((12 * embeddings @ weights.T).softmax(dim=1), 1)[:, 0]
    calibration, metrics = run_calibration(embeddings, labels, weights)
    assert calibration.scale == pytest.approx(12, rel=0.15)
    assert metrics["calibration_error"] < 3


def test_calibrate_cross_validates_metrics_over_classes():
    """Accuracy is 100% for even classes and 0% for odd ones, so no fold predicts the other."""
    weights, labels = torch.eye(10), torch.arange(1000) % 10
    _, metrics = run_calibration(weights[labels - labels % 2], labels, weights)
    assert metrics["calibration_error"] > 70


def test_calibrate_limits_confidence_for_few_correct_queries():
    weights = torch.eye(3)
    calibration, _ = run_calibration(weights, torch.arange(3), weights)
    assert (calibration.scale * weights[0]).softmax(dim=0)[0] < 0.9


def test_calibrate_sets_threshold_midway_between_separable_known_and_unknown_scores():
    calibration, metrics = run_calibration(torch.eye(4), torch.arange(4), torch.eye(4))
    assert calibration.threshold == 0.5
    assert metrics["known_kept"] == metrics["unknown_caught"] == metrics["unknown_auroc"] == 100


@pytest.mark.parametrize("unknown_fraction", [0.05, 0.2, 0.5])
def test_calibrate_threshold_rejects_expected_fraction_of_new_queries(unknown_fraction):
    torch.manual_seed(0)
    centers = normalize(torch.randn(600, 32))
    weights, labels = centers[:300], torch.arange(3000) % 300
    queries = sample_queries(weights, labels, 0.25)
    calibration, _ = run_calibration(queries, labels, weights, unknown_fraction)

    def compute_rejection_rate(query_labels):
        top_cosines = (sample_queries(centers, query_labels, 0.25) @ weights.T).topk(20).values
        open_set_scores = calibration.compute_open_set_score(top_cosines, 0)
        return (open_set_scores < calibration.threshold).float().mean()

    known_rate, unknown_rate = compute_rejection_rate(labels), compute_rejection_rate(labels + 300)
    rejection_rate = (1 - unknown_fraction) * known_rate + unknown_fraction * unknown_rate
    assert rejection_rate == pytest.approx(unknown_fraction, abs=0.02)


def test_calibrate_selects_positive_contrast_for_clustered_classes():
    torch.manual_seed(0)
    weights, labels = torch.randn(200, 64), torch.arange(2000) % 200
    weights[:100] += 1.5 * torch.randn(64)
    weights = normalize(weights)
    noise_std = torch.where(labels < 100, 0.06, 0.2)[:, None]
    calibration, metrics = run_calibration(
        sample_queries(weights, labels, noise_std), labels, weights
    )
    assert calibration.contrast > 0
    assert metrics["unknown_auroc"] > metrics["cosine_auroc"] + 5


def test_calibrate_without_queries_derives_threshold_from_class_weights():
    angles = torch.arange(8) * np.pi / 4
    weights = torch.stack([angles.cos(), angles.sin()], dim=1)
    embeddings, labels = torch.empty(0, 2), torch.empty(0, dtype=torch.int64)
    calibration, metrics = run_calibration(embeddings, labels, weights)
    assert calibration == Calibration(INITIAL_SCALE, threshold=round(np.cos(np.pi / 4), 4))
    assert set(metrics.values()) == {None}


@pytest.mark.parametrize("is_informative", [True, False])
def test_calibrate_penalizes_compact_classes_only_if_that_helps(is_informative):
    """Each class has a sibling, whose distance is proportional to their noise."""
    torch.manual_seed(0)
    noise_std, labels = torch.tensor([0.04, 0.04, 0.12, 0.12] * 10), torch.arange(2000) % 40
    parents = normalize(torch.randn(20, 64)).repeat_interleave(2, dim=0)
    centers = sample_queries(parents, torch.arange(40), noise_std[:, None])
    support, queries = sample_queries(centers, labels, noise_std[labels, None]).split([400, 1600])
    batch = (support.numpy(), labels[:400].numpy())
    head = CosineHead(np.empty((0, 64), np.float32)).add_embeddings([batch], 40)
    if not is_informative:  # Each class gets the statistics of one with the other noise.
        head.statistics[:] = np.roll(head.statistics, 2, axis=0)
    samples = measure_queries(queries, score_queries(queries, labels[400:], head), head)
    calibration, metrics, _ = calibrate(samples, head, INITIAL_SCALE, 0.2)
    assert (calibration.compactness_weight > 0) == is_informative
    assert (metrics["unknown_auroc"] > metrics["cosine_auroc"] + 5) == is_informative

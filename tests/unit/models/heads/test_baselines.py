"""Each baseline's scores, compared with a direct implementation of its formula."""

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize, pad
from torch.nn.utils.rnn import pad_sequence

from hffsl.models.heads.baselines import BASELINES

EMBEDDING_DIM = 6
SCALE = 5
CLASS_SIZES = (3, 1, 2, 3)


def make_task(method):
    """Return the baseline, its (N, D) support, the same padded to (C, K, D), and 7 queries."""
    torch.manual_seed(0)
    support = torch.randn(sum(CLASS_SIZES), EMBEDDING_DIM)
    padded_support = pad_sequence(support.split(CLASS_SIZES), batch_first=True)
    baseline = BASELINES[method](EMBEDDING_DIM, SCALE).requires_grad_(False)
    return baseline, support, padded_support, torch.randn(7, EMBEDDING_DIM)


def test_pn_scores_by_squared_distance_to_class_mean():
    baseline, support, padded_support, queries = make_task("pn")
    class_means = torch.stack([rows.mean(dim=0) for rows in support.split(CLASS_SIZES)])
    expected = 1 - torch.cdist(queries, class_means).square() / (2 * EMBEDDING_DIM)
    assert torch.allclose(baseline.fit(padded_support)(queries), expected, atol=1e-5)


def test_mn_sums_attention_over_each_class():
    baseline, support, padded_support, queries = make_task("mn")
    attention = (SCALE * cosine_similarity(queries[:, None], support, dim=2)).softmax(dim=1)
    expected = torch.stack([part.sum(dim=1) for part in attention.split(CLASS_SIZES, dim=1)], dim=1)
    probabilities = (SCALE * baseline.fit(padded_support)(queries)).softmax(dim=1)
    assert torch.allclose(probabilities, expected, atol=1e-5)


def test_r2d2_matches_dual_form_of_ridge_regression():
    baseline, support, padded_support, queries = make_task("r2d2")
    support_features, query_features = (
        pad(EMBEDDING_DIM**0.5 * normalize(embeddings), (0, 1), value=1)
        for embeddings in (support, queries)
    )
    targets = torch.eye(len(CLASS_SIZES)).repeat_interleave(torch.tensor(CLASS_SIZES), dim=0)
    ridge = len(support) * torch.eye(len(support))
    coefficients = torch.linalg.solve(support_features @ support_features.T + ridge, targets)
    expected = query_features @ support_features.T @ coefficients
    scores = baseline.fit(padded_support)(queries)
    assert torch.allclose(normalize(scores), normalize(expected), atol=1e-5)


def test_pmn_scores_depend_on_other_classes():
    baseline, _, padded_support, queries = make_task("pmn")
    four_class_scores = baseline.fit(padded_support)(queries)
    two_class_scores = baseline.fit(padded_support[:2])(queries)
    assert not torch.allclose(four_class_scores[:, :2], two_class_scores, atol=1e-3)


def test_pmn_with_zero_parameters_scores_by_cosine_to_class_mean():
    baseline, _, padded_support, queries = make_task("pmn")
    for parameter in (*baseline.context.parameters(), *baseline.reader.parameters()):
        parameter.zero_()
    expected = normalize(queries) @ normalize(padded_support.sum(dim=1)).T
    assert torch.allclose(baseline.fit(padded_support)(queries), expected, atol=1e-5)


@pytest.mark.parametrize("method", BASELINES)
def test_fit_scores_each_query_independently(method):
    baseline, _, padded_support, queries = make_task(method)
    score_queries = baseline.fit(padded_support)
    assert torch.allclose(score_queries(queries)[:1], score_queries(queries[:1]), atol=1e-5)


@pytest.mark.parametrize("method", BASELINES)
def test_fit_has_correct_gradients_for_support_and_queries(method):
    baseline, _, _, queries = make_task(method)
    baseline.double()
    inputs = [x.double().requires_grad_() for x in (torch.randn(3, 2, EMBEDDING_DIM), queries)]
    assert torch.autograd.gradcheck(lambda support, queries: baseline.fit(support)(queries), inputs)

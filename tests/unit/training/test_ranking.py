from unittest.mock import patch

import numpy as np
import pytest
import torch

from hffsl.models.heads import base
from hffsl.models.heads.cosine import CosineHead
from hffsl.training.ranking import NEGATIVE_COUNT, score_nested_tasks, score_queries
from tests.support.models import make_scoring_task


def test_score_queries_in_chunks_matches_full_matrix(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_ELEMENT_COUNT", 1)
    monkeypatch.setattr(base, "MIN_CHUNK_ROWS", 32)
    embeddings, labels, weights = make_scoring_task(100, 30)
    with patch.object(CosineHead, "score", autospec=True, side_effect=CosineHead.score) as spy:
        scores = score_queries(embeddings, labels, CosineHead(weights.numpy()))
    assert sorted(len(call.args[1]) for call in spy.call_args_list) == [4, 32, 32, 32]

    ranking = (embeddings @ weights.T).argsort(dim=1, descending=True)
    is_true_class = ranking == labels[:, None]
    assert scores.ranks.tolist() == is_true_class.nonzero()[:, 1].tolist()
    for k in (1, 5):
        assert scores.compute_accuracy(k) == pytest.approx(is_true_class[:, :k].sum().item())
    negative_classes = ranking[~is_true_class].view(100, 29)
    assert (scores.negative_indices == negative_classes[:, :20].numpy()).all()


def test_score_queries_among_many_classes_matches_full_matrix():
    embeddings, labels, weights = make_scoring_task(300, 5003, noise=0.15)
    cosines = embeddings.double() @ weights.double().T
    margins = cosines - cosines.gather(1, labels[:, None])
    scores = score_queries(embeddings, labels, CosineHead(weights.numpy()))
    ranks = torch.from_numpy(scores.ranks)
    assert ((margins > 1e-6).sum(dim=1) <= ranks).all()
    assert (ranks < (margins > -1e-6).sum(dim=1)).all()
    assert ranks.min() == 0
    assert ranks.max() > NEGATIVE_COUNT
    expected = cosines.scatter(1, labels[:, None], -2).topk(NEGATIVE_COUNT).values
    assert scores.negative_scores == pytest.approx(expected.numpy(), abs=1e-6)


@pytest.mark.parametrize("classes", [[], [7], [2, 9], [*range(3, 30)]])
def test_nested_task_equals_task_with_only_its_classes(classes):
    embeddings, labels, weights = make_scoring_task(100, 30)
    head, class_sets = CosineHead(weights.numpy()), [np.arange(30), np.array(classes, int)]
    outer, inner = score_nested_tasks(embeddings, labels, head, class_sets)
    np.testing.assert_equal(outer, score_queries(embeddings, labels, head))
    rows = np.isin(labels, classes)
    inner_labels = torch.from_numpy(np.searchsorted(classes, labels[rows].numpy()))
    expected = score_queries(embeddings[rows], inner_labels, head.select_classes(classes))
    for actual_column, expected_column in zip(inner, expected, strict=True):
        np.testing.assert_allclose(actual_column, expected_column, atol=1e-6)


@pytest.mark.parametrize("value", [0.5, float("nan")])
def test_score_queries_gives_zero_accuracy_for_constant_embeddings(value):
    embeddings = torch.full((10, 4), value)
    scores = score_queries(embeddings, torch.arange(10), CosineHead(embeddings.numpy()))
    assert scores.compute_accuracy() == 0

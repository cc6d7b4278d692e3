import pytest
import torch
from torch.nn.functional import normalize

from hffsl.models.heads.cosine import compute_norm_scales
from hffsl.training.corrections import constrain_class_weights, fit_balance
from hffsl.training.whitening import fit_whitening
from tests.support.embeddings import (
    CLASS_COUNT,
    EMBEDDING_DIM,
    compute_top1_hits,
    make_cluster_sampler,
)


@pytest.mark.parametrize("whiten", [False, True])
def test_fit_balance_improves_accuracy_of_one_shot_classes(whiten):
    sample_embeddings = make_cluster_sampler()
    shots = torch.tensor([20, 1] * (CLASS_COUNT // 2))
    support, support_labels = sample_embeddings(shots, noise_std=1.7)
    queries, query_labels = sample_embeddings(50, noise_std=1.7)
    balance = fit_balance(support[None], support_labels, whiten=whiten)
    weight_scales = torch.from_numpy(compute_norm_scales(shots.float().numpy(), balance))
    if whiten:
        whitening = fit_whitening(support, support_labels)
        support, queries = whitening(support), whitening(queries)
    baseline_hits = compute_top1_hits(queries, query_labels, support, support_labels)
    balanced_hits = compute_top1_hits(queries, query_labels, support, support_labels, weight_scales)
    is_one_shot = shots[query_labels] == 1
    assert balanced_hits[is_one_shot].mean() > baseline_hits[is_one_shot].mean() + 0.05
    assert balanced_hits.mean() > baseline_hits.mean()


def test_constrain_class_weights_scales_update_with_shots_and_preserves_score_of_mean():
    torch.manual_seed(0)
    means, tuned_weights = (
        normalize(torch.randn(1, EMBEDDING_DIM)).expand(3, -1) for _ in range(2)
    )
    weights = constrain_class_weights(tuned_weights, means, torch.tensor([1, 2, 100]))
    update_norms = (weights - means).norm(dim=1)
    assert 0 == update_norms[0] < update_norms[1] < update_norms[2]
    assert (weights * means).sum(dim=1).numpy() == pytest.approx(1, abs=1e-5)

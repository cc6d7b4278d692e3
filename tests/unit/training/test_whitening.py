import pytest
import torch

from hffsl.errors import HffslError
from hffsl.training.whitening import fit_whitening
from tests.support.embeddings import EMBEDDING_DIM, compute_top1_hits, make_cluster_sampler


@pytest.mark.parametrize(("shots", "min_improvement"), [(5, 0.3), (1, 0.1)])
def test_fit_whitening_improves_accuracy_under_anisotropic_noise(shots, min_improvement):
    sample_embeddings = make_cluster_sampler()
    noise_std = torch.cat([torch.full((6,), 9.0), torch.full((EMBEDDING_DIM - 6,), 0.7)])
    support, support_labels = sample_embeddings(shots, noise_std)
    queries, query_labels = sample_embeddings(20, noise_std)
    whiten = fit_whitening(support, support_labels)
    baseline_hits = compute_top1_hits(queries, query_labels, support, support_labels)
    whitened_hits = compute_top1_hits(
        whiten(queries), query_labels, whiten(support), support_labels
    )
    assert whitened_hits.mean() > baseline_hits.mean() + min_improvement
    assert whiten(queries).norm(dim=1).numpy() == pytest.approx(1, abs=1e-5)


def test_fit_whitening_rejects_dimension_above_limit():
    with pytest.raises(HffslError, match="up to 4,096 dimensions"):
        fit_whitening(torch.ones(2, 5000), torch.arange(2))


@pytest.mark.parametrize(("dimension", "shrinkage"), [(6, 0.5), (30, 1), (120, 2), (300, 3)])
def test_fit_whitening_matches_literal_formula(dimension, shrinkage):
    torch.manual_seed(0)
    embeddings, labels = torch.randn(30, dimension), torch.arange(30) // 3
    means = embeddings.view(10, 3, -1).mean(dim=1)
    covariance = (embeddings - means[labels]).T.cov() * 29 / 20 + 0.1 * means.T.cov(correction=0)
    shrunk = covariance / covariance.diag().mean() / shrinkage + torch.eye(dimension)
    matrix = torch.from_numpy(fit_whitening(embeddings, labels).matrix)
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(matrix @ shrunk @ matrix, torch.eye(dimension), atol=1e-4, rtol=0)

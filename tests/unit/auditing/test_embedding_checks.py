"""The checks that need only embeddings, on Gaussian clusters."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from hffsl.auditing import embeddings as module
from hffsl.auditing.classes import find_duplicate_classes, find_mixed_classes
from hffsl.auditing.embeddings import LabeledEmbeddings, center_embeddings, find_nearest_pairs
from hffsl.auditing.labels import find_misfits
from tests.support.embeddings import CLASS_COUNT, make_cluster_sampler


def sample_clusters(shots):
    return make_cluster_sampler()(shots, 0.7)


def wrap(values, labels):
    return LabeledEmbeddings(center_embeddings(values), labels.unique(return_inverse=True)[1])


@pytest.mark.parametrize("shots", [1, 2, 5, 20])
def test_clean_clusters_have_no_finding(shots):
    embeddings = wrap(*sample_clusters(shots))
    checks = (find_misfits, find_duplicate_classes, find_mixed_classes)
    assert [len(check(embeddings)[0]) for check in checks] == [0, 0, 0]


def test_find_misfits_suggests_true_class_and_separates_outlier():
    values, labels = sample_clusters(5)
    labels[7] = 30
    # Orthogonal to every class.
    values[52] = torch.linalg.svd(wrap(values.clone(), labels).class_sums)[2][-1]
    misfits = find_misfits(wrap(values, labels))
    assert misfits.rows.tolist() == [7, 52]
    assert misfits.is_outlier.tolist() == [False, True]
    assert misfits.nearest_classes[0] == 1


def test_own_cosine_excludes_image_itself():
    embeddings = LabeledEmbeddings(torch.eye(3), torch.tensor([0, 0, 1]))
    assert embeddings.own_cosines.nan_to_num(9).tolist() == [0, 0, 9]


def test_find_duplicate_classes_gives_split_class_once():
    values, labels = sample_clusters(20)
    labels[60:70] = CLASS_COUNT
    assert find_duplicate_classes(wrap(values, labels))[0].tolist() == [[3, CLASS_COUNT]]


@pytest.mark.parametrize("shots", [2, 5, 50])
def test_find_mixed_classes_gives_image_of_each_part(shots):
    values, labels = sample_clusters(shots)
    [rows], _ = find_mixed_classes(wrap(values, labels.where(labels != 9, 4)))
    assert sorted(labels[rows].tolist()) == [4, 9]


def test_find_nearest_pairs_in_cells_finds_copies(monkeypatch):
    monkeypatch.setattr(module, "MAX_EXACT_ROWS", 100)
    monkeypatch.setattr(module, "ROWS_PER_CELL", 20)
    values, _ = sample_clusters(10)
    values = torch.cat([values, normalize(values[:50] + 0.01 * torch.randn(50, values.shape[1]))])
    pairs = {*map(tuple, find_nearest_pairs(values, 1).tolist())}
    assert pairs >= {(row, 600 + row) for row in range(50)}
    assert all(first < second for first, second in pairs)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.sampled_from([0, 1]))
def test_checks_give_finite_scores_for_tiny_or_identical_classes(sizes, noise):
    torch.manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    embeddings = wrap(normalize(1 + noise * torch.randn(len(labels), 4)), labels)
    for check in (find_misfits, find_duplicate_classes, find_mixed_classes):
        assert check(embeddings)[-1].isfinite().all()

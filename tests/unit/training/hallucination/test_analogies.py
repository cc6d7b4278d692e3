"""Clustering the base classes, and mining analogies among their centroids."""

from itertools import permutations

import pytest
import torch
from torch.nn.functional import cosine_similarity

from hffsl.models.heads import base
from hffsl.training.hallucination.analogies import Centroids, cluster_features, mine_quadruplets


def mine_by_brute_force(points, labels):
    pairs = [(i, j) for i, j in permutations(range(len(labels)), 2) if labels[i] == labels[j]]
    differences = torch.stack([points[i] - points[j] for i, j in pairs])
    pair_labels = labels[[i for i, _ in pairs]]
    cosines = cosine_similarity(differences[:, None], differences, dim=2)
    best_indices = cosines.masked_fill(pair_labels[:, None] == pair_labels, -1).argmax(dim=1)
    return [[*pair, *pairs[index]] for pair, index in zip(pairs, best_indices, strict=True)]


def test_cluster_features_reduces_large_class_and_keeps_small_class():
    torch.manual_seed(0)
    modes = 10 * torch.eye(3)
    large_class, small_class = modes.repeat(20, 1) + 0.1 * torch.randn(60, 3), torch.randn(2, 3)
    labels = torch.tensor([7] * 60 + [2] * 2)
    centroids = cluster_features(torch.cat([large_class, small_class]), labels, max_count=3)
    assert centroids.labels.tolist() == [2, 2, 7, 7, 7]
    assert torch.equal(centroids.points[:2], small_class)
    assert torch.cdist(modes, centroids.points[2:]).amin(dim=1).max() < 0.2


# The classes have 56 pairs. Chunks of 5 rows begin and end inside classes.
@pytest.mark.parametrize(("chunk_size", "expected_chunk_count"), [(1, 56), (5, 12), (56, 1)])
def test_mine_quadruplets_in_chunks_matches_brute_force(
    chunk_size, expected_chunk_count, monkeypatch
):
    iterate_chunks, chunk_slices = base.Head.iterate_chunks, []

    def record_chunks(head, row_count):
        for rows in iterate_chunks(head, row_count):
            chunk_slices.append(rows)
            yield rows

    monkeypatch.setattr(base, "CHUNK_ELEMENT_COUNT", 1)
    monkeypatch.setattr(base, "MIN_CHUNK_ROWS", chunk_size)
    monkeypatch.setattr(base.Head, "iterate_chunks", record_chunks)
    torch.manual_seed(0)
    labels = torch.arange(9).repeat_interleave(torch.tensor([4, 1, 6, 2, 5, 3, 6, 1, 4]))
    points = torch.randn(len(labels), 5)

    quadruplets = mine_quadruplets(Centroids(points, labels), 1000)
    assert len(chunk_slices) == expected_chunk_count
    assert sorted(quadruplets.tolist()) == sorted(mine_by_brute_force(points, labels))


def test_mine_quadruplets_respects_pair_limit_with_5000_classes():
    torch.manual_seed(0)
    labels = torch.arange(5000).repeat_interleave(100)
    quadruplets = mine_quadruplets(Centroids(torch.randn(len(labels), 4), labels), 500)
    a1_labels, a2_labels, b1_labels, b2_labels = labels[quadruplets].T
    assert 900 < len(quadruplets) <= 1000
    assert ((a1_labels == a2_labels) & (b1_labels == b2_labels)).all()
    assert ((a1_labels != b1_labels) & (quadruplets[:, 0] != quadruplets[:, 1])).all()

import math

import pytest
import torch
from torch.autograd import gradcheck
from torch.nn.functional import normalize

from hffsl.training.objectives.losses import compute_am_softmax_loss, compute_gor_loss

LABELS = torch.tensor([0, 1, 1, 2, 3, 0, 4])


def make_unit_vectors(row_count, dim, seed, offset=0.0):
    generator = torch.Generator().manual_seed(seed)
    return normalize(torch.randn(row_count, dim, dtype=torch.float64, generator=generator) + offset)


# One case on each side of the hinge max(0, second_moment - 1 / dim).
GOR_EMBEDDINGS = {
    "clustered": make_unit_vectors(7, 6, seed=2, offset=2),
    "near-orthogonal": normalize(torch.eye(7, 8, dtype=torch.float64) + 0.05),
}


def compute_reference_am_softmax(embeddings, weights, labels, scale, margin):
    total_loss = 0
    for embedding, label in zip(embeddings, labels, strict=True):
        terms = [
            math.exp(scale * (float(embedding @ weight) - margin * (class_index == int(label))))
            for class_index, weight in enumerate(weights)
        ]
        total_loss -= math.log(terms[label] / sum(terms))
    return total_loss / len(labels)


def compute_reference_gor(embeddings, labels):
    row_count, dim = embeddings.shape
    products = [
        float(embeddings[i] @ embeddings[j])
        for i in range(row_count)
        for j in range(i)
        if labels[i] != labels[j]
    ]
    first_moment = sum(products) / len(products)
    second_moment = sum(product**2 for product in products) / len(products)
    return first_moment**2 + max(0, second_moment - 1 / dim)


@pytest.mark.parametrize(("scale", "margin"), [(1, 0), (16, 0.1), (30, 0.6)])
def test_am_softmax_matches_reference(scale, margin):
    embeddings, weights = make_unit_vectors(7, 6, seed=0), make_unit_vectors(5, 6, seed=1)
    loss = compute_am_softmax_loss(
        embeddings, weights, LABELS, torch.tensor(scale, dtype=torch.float64), margin
    )
    expected = compute_reference_am_softmax(embeddings, weights, LABELS, scale, margin)
    assert loss.item() == pytest.approx(expected)


def test_am_softmax_passes_gradcheck_for_embeddings_weights_and_scale():
    def compute_loss(embeddings, weights, scale):
        return compute_am_softmax_loss(embeddings, weights, LABELS, scale, 0.2)

    embeddings, weights = make_unit_vectors(7, 6, seed=0), make_unit_vectors(5, 6, seed=1)
    inputs = [embeddings, weights, torch.tensor(9.0).double()]
    assert gradcheck(compute_loss, [tensor.requires_grad_() for tensor in inputs])


@pytest.mark.parametrize("case", GOR_EMBEDDINGS)
def test_gor_loss_matches_reference(case):
    embeddings = GOR_EMBEDDINGS[case]
    gor = compute_gor_loss(embeddings, LABELS)
    assert gor.item() == pytest.approx(compute_reference_gor(embeddings, LABELS))


@pytest.mark.parametrize("case", GOR_EMBEDDINGS)
def test_gor_loss_passes_gradcheck(case):
    embeddings = GOR_EMBEDDINGS[case].clone().requires_grad_()
    assert gradcheck(lambda rows: compute_gor_loss(rows, LABELS), embeddings)


def test_gor_loss_is_zero_for_single_class():
    assert compute_gor_loss(make_unit_vectors(4, 6, seed=0), torch.zeros(4)) == 0

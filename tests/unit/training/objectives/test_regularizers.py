"""The feature regularizers."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from hffsl.training.objectives.losses import (
    REGULARIZERS,
    compute_batch_sgm,
    compute_l2,
    compute_sgm,
)


def test_regularizers_match_their_definitions():
    """SGM is the squared gradient norm of the class weights, and L2 the squared feature norm."""
    torch.manual_seed(0)
    features, labels = torch.randn(5, 3), torch.tensor([0, 1, 1, 3, 2])
    weights = torch.randn(4, 3, requires_grad=True)

    def compute_squared_gradient_norm(rows):
        loss = cross_entropy(features[rows] @ weights.T, labels[rows])
        return torch.autograd.grad(loss, weights)[0].square().sum().item()

    arguments = features, features @ weights.detach().T, labels
    sample_norms = [compute_squared_gradient_norm([index]) for index in range(5)]
    assert compute_sgm(*arguments) == pytest.approx(sum(sample_norms) / 5)
    assert compute_batch_sgm(*arguments) == pytest.approx(
        compute_squared_gradient_norm(slice(None))
    )
    assert compute_l2(*arguments) == pytest.approx(sum(row @ row for row in features) / 5)


@pytest.mark.parametrize("name", REGULARIZERS)
def test_regularizer_has_correct_gradients(name):
    torch.manual_seed(0)
    inputs = [torch.randn(4, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    labels = torch.tensor([0, 1, 2, 1])
    assert torch.autograd.gradcheck(lambda *tensors: REGULARIZERS[name](*tensors, labels), inputs)

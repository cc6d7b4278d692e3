import pytest
import torch

from hffsl.training.optimizers import Muon, orthogonalize


def test_orthogonalize_maps_singular_values_near_one():
    matrix = torch.eye(6, 3) * torch.tensor([10.0, 3, 1])
    assert torch.linalg.svdvals(orthogonalize(matrix)).tolist() == pytest.approx([1] * 3, abs=0.35)


def test_muon_step_descends_gradient_and_preserves_kernel_norm():
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.randn(4, 3, 3, 3))
    initial_kernel, kernel.grad = kernel.detach().clone(), torch.randn(4, 3, 3, 3)
    Muon([kernel], lr=0.1).step()
    assert ((kernel - initial_kernel) * kernel.grad).sum() < 0
    assert kernel.norm().item() == pytest.approx(initial_kernel.norm().item())

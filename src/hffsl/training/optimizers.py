"""The optimizers, their parameter groups and the learning rate schedule."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer, SparseAdam
from torch.optim.lr_scheduler import LambdaLR

from hffsl.config.schema import TrainingParams
from hffsl.training.objectives.base import Objective

WARMUP_FRACTION = 0.1
MOMENTUM = 0.8
NEWTON_SCHULZ_STEPS = 3
# The published coefficients of the quintic that pushes singular values towards 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def build_optimizers(
    network: nn.Module, objective: Objective, params: TrainingParams
) -> list[Optimizer]:
    """Return optimizers that cover `network` at `params.lr`, and `objective` at `head_lr`."""
    matrices = [tensor for tensor in network.parameters() if tensor.ndim >= 2]
    vectors = [tensor for tensor in network.parameters() if tensor.ndim < 2]
    sparse = objective.get_sparse_parameters()
    dense = [tensor for tensor in objective.parameters() if tensor not in set(sparse)]
    decay = 5e-4 if params.optimizer == "sgd" else 0.05
    groups = [
        {"params": dense, "lr": params.head_lr, "weight_decay": decay * objective.uses_decay},
        {"params": vectors, "lr": params.lr},
    ]
    optimizers: list[Optimizer] = [SparseAdam(sparse, params.head_lr)] if sparse else []
    if params.optimizer == "muon" and matrices:
        optimizers.append(Muon(matrices, params.lr, objective.dtype))
    else:
        groups.append({"params": matrices, "lr": params.lr, "weight_decay": decay})
    if params.optimizer == "sgd":
        return [*optimizers, SGD(groups, momentum=0.9, nesterov=True)]
    return [*optimizers, AdamW(groups, weight_decay=0, fused=True)]


def build_scheduler(optimizer: Optimizer, step_count: int) -> LambdaLR:
    """Return a schedule of linear warmup and linear decay over `step_count` steps."""
    warmup = math.ceil(WARMUP_FRACTION * step_count)
    decay = step_count - warmup + 1
    return LambdaLR(optimizer, lambda step: min((step + 1) / warmup, (step_count - step) / decay))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values brought near 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon(Optimizer):
    """Muon (Jordan et al., 2024), with each matrix held at its initial norm.

    Steps are relative to that norm, so one learning rate suits every layer and width. torch's Muon
    does not support convolutions, and it and timm's always iterate in bfloat16, which is slow on
    some CPUs.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(matrices, {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    self._update_matrix(matrix, matrix.grad, group["lr"])

    def _update_matrix(self, matrix: Tensor, gradient: Tensor, lr: float) -> None:
        state = self.state[matrix]
        if not state:
            # A matrix that starts at zero would stay there, so its norm has a lower bound.
            state.update(velocity=torch.zeros_like(matrix), norm=matrix.norm().clamp(min=1e-2))
        velocity = state["velocity"].mul_(MOMENTUM).add_(gradient)
        lookahead = gradient.add(velocity, alpha=MOMENTUM).reshape(len(matrix), -1)
        step = lr * state["norm"] / min(lookahead.shape) ** 0.5
        if self._dtype == torch.bfloat16:  # Gradients would overflow float16.
            lookahead = lookahead.bfloat16()
        matrix.addcmul_(orthogonalize(lookahead).reshape(matrix.shape), -step)
        matrix.mul_(state["norm"] / matrix.norm().clamp(min=1e-12))

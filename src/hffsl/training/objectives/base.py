"""The interface of a training objective."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


class Objective(nn.Module, ABC):
    """A loss function. Its own parameters are trained at `head_lr`."""

    uses_decay = False
    """Whether weight decay applies to those parameters."""
    dtype = torch.float32
    """The precision of its large matrix products."""

    @property
    def scale(self) -> Tensor:
        """The factor from the model's scores to logits."""
        return torch.tensor(1.0)

    def get_sparse_parameters(self) -> list[Tensor]:
        """Return the parameters that have sparse gradients."""
        return []

    @abstractmethod
    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return `loss` and other scalars to log, for (N, d) `features` and (N,) `labels`."""

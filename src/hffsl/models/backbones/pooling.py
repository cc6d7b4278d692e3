"""Global pooling that weights the center of an image above its edges."""

import torch
from torch import Tensor, nn

# Of the Gaussian weights, in coordinates that run from -1 to 1 between the outermost cells.
CENTER_STD = 0.9


class CenterPool(nn.Module):
    """Maps (N, C, H, W) features to their (N, C, 1, 1) weighted mean.

    The edges of a photo are mostly background, which the few images of a class often share.
    """

    def forward(self, features: Tensor) -> Tensor:
        rows, columns = (torch.linspace(-1, 1, size) / CENTER_STD for size in features.shape[2:])
        weights = (-(rows[:, None] ** 2 + columns**2) / 2).exp()
        weights = (weights / weights.sum()).to(features.device)
        return (features * weights).sum(dim=(2, 3), keepdim=True)


def install_center_pooling(backbone: nn.Module) -> None:
    """Replace the global average pooling of each timm CNN in `backbone`. No weight changes."""
    from timm.layers.adaptive_avgmax_pool import SelectAdaptivePool2d

    for layer in backbone.modules():
        if isinstance(layer, SelectAdaptivePool2d) and isinstance(layer.pool, nn.AdaptiveAvgPool2d):
            layer.set_submodule("pool", CenterPool())

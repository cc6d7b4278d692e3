"""A small residual network for small images."""

import torch
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + nn.functional.relu(self.norm(self.convolution(inputs)), inplace=True)


def _build_downsampling(in_channels: int, out_channels: int) -> list[nn.Module]:
    # Pooling first leaves the norm and the ReLU a quarter of the work.
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def build_compact_network(channels: int, size: int, width: int) -> nn.Sequential:
    """Return a network from (N, channels, size, size) images to flat features.

    It ends in a coarse grid instead of a global mean: the position of a stroke matters.
    """
    return nn.Sequential(
        nn.Conv2d(channels, width, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        *_build_downsampling(width, 2 * width),
        ResidualBlock(2 * width),
        *_build_downsampling(2 * width, 4 * width),
        ResidualBlock(4 * width),
        ResidualBlock(4 * width),
        nn.AvgPool2d(size // 32, ceil_mode=True) if size >= 64 else nn.Identity(),
        nn.Flatten(),
    )


class TwoBranchNetwork(nn.Module):
    """One branch for the foreground crop, and a narrower one for the padded image.

    The second keeps the drawing's size and position. The attribute names are stored.
    """

    def __init__(self, channels: int, size: int, width: int) -> None:
        super().__init__()
        self.ink = build_compact_network(channels, size, width)
        self.sheet = build_compact_network(channels, size, width // 2)

    def forward(self, images: Tensor) -> Tensor:
        # A clone, since one channel counts as contiguous in either layout.
        crop, full = (part.clone(memory_format=torch.channels_last) for part in images.chunk(2, 1))
        return torch.cat([self.ink(crop), self.sheet(full)], dim=1)

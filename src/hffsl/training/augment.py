"""Random affine and elastic transforms, applied to a batch at once on its device."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from hffsl.config.schema import AugmentParams

# An elastic transform interpolates the displacements of a square grid of control points.
GRID_SIZE = 4


def apply_transforms(images: Tensor, maps: Tensor) -> Tensor:
    """Resample the (N, channels, S, S) float `images` with the N `maps` of `sample_transforms`."""
    count, size = len(images), images.shape[-1]
    grid = maps @ _build_basis(size, images.device)[: maps.shape[2]]
    # Clamping continues the background beyond the edge; MPS has no padding_mode="border".
    edge = 1 - 1 / size
    grid = grid.clamp_(-edge, edge).view(count, 2, size, size).permute(0, 2, 3, 1)
    return grid_sample(images, grid, align_corners=False)


@cache
def _build_basis(size: int, device: torch.device) -> Tensor:
    """Return a column for each pixel: x, y, 1, and the weight of each control point."""
    axis = (2 * torch.arange(size) + 1) / size - 1
    affine = torch.stack([axis.repeat(size), axis.repeat_interleave(size), torch.ones(size**2)])
    control_points = torch.eye(GRID_SIZE**2).view(1, -1, GRID_SIZE, GRID_SIZE)
    elastic = interpolate(control_points, size, mode="bicubic", align_corners=True)[0].flatten(1)
    return torch.cat([affine, elastic]).to(device)


def sample_transforms(dihedral: Tensor, limits: AugmentParams) -> Tensor:
    """Sample maps from output to input coordinates, within `limits`.

    Args:
        dihedral: (N,) dihedral transforms, which are folded into the maps.
        limits: The ranges to sample from.

    Returns:
        (N, 2, 3) affine maps, with one more column for each control point if `limits.elastic`.
    """
    count = len(dihedral)

    def sample_uniform(limit: float, *shape: int) -> Tensor:
        return (torch.rand(count, *shape) * 2 - 1) * limit

    angles = dihedral % 4 * (math.pi / 2) + sample_uniform(math.radians(limits.rotate))
    cos, sin = angles.cos(), angles.sin()
    rotations = torch.stack([cos, -sin, sin, cos], dim=1).view(count, 2, 2)

    ranges = torch.tensor([[limits.scale, limits.shear], [limits.shear, limits.scale]])
    distortions = torch.eye(2) + sample_uniform(1, 2, 2) * ranges
    is_flipped = dihedral >= 4
    if limits.flip:
        is_flipped = is_flipped ^ (torch.rand(count) < 0.5)
    distortions[:, 0] *= 1 - 2 * is_flipped[:, None].float()

    # The grid runs from -1 to 1, so the side is 2 long.
    columns = [rotations @ distortions, sample_uniform(2 * limits.shift, 2, 1)]
    if limits.elastic:
        columns.append(2 * limits.elastic * torch.randn(count, 2, GRID_SIZE**2))
    return torch.cat(columns, dim=2)

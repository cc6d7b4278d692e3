"""Compares the pixels of two images, after finding the crop that maps one onto the other.

Embeddings cannot tell a copy from a second photo of the same scene. Fine detail can, since it
matches only if no perspective, rotation or object has changed. Coordinates are between -1 and 1,
and a transform is (N, 2, 2): the scale and the shift, of the y axis and of the x axis.
"""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.models.arrays import FloatArray

MIN_PHOTO_CORRELATION = 0.93
# Two different drawings, or very small images, may match closely by chance.
MIN_DRAWING_CORRELATION = 0.98
BATCH_SIZE = 64
MAX_INPUT_SIZE = 80
SIZE = 64
SEARCH_SIZE = 32
TEMPLATE_SIZE = 12
# The fraction of each side of the second image that is searched for in the first.
TEMPLATE_FRACTION = 0.6
SCALES = (0.72, 0.8, 0.9, 1, 1.11, 1.25, 1.39)
SHIFT_STEP = 0.08
# Pairs below these correlations, after the search and after its refinement, are not copies.
MIN_COARSE_CORRELATIONS = (0.7, 0.93)
REFINEMENT_STEPS = 4
MIN_OVERLAP = 0.45
# The largest difference of 8-bit values within a row or a column of a uniform border.
BORDER_TOLERANCE = 16


def get_min_correlation(preprocessing: Preprocessing) -> float:
    """Return the result of `compare_images` from which two images are near-duplicates."""
    has_little_detail = "ink" in preprocessing.resize_modes or preprocessing.size < SIZE
    return MIN_DRAWING_CORRELATION if has_little_detail else MIN_PHOTO_CORRELATION


def compare_images(first: Pixels, second: Pixels) -> FloatArray:
    """Return the (N,) correlations of the fine detail of N pairs of (H, W, channels) images.

    A pair that is far from matching has 0.
    """
    source, target = (_crop_borders(convert_images(x, MAX_INPUT_SIZE)) for x in (first, second))
    identity = torch.tensor([[[1.0, 0], [1, 0]]])
    small = [_resample(x.mean(1, True), identity, SEARCH_SIZE, 2.2) for x in (source, target)]
    correlations, transforms = _search_transforms(*small)
    rows = (correlations >= MIN_COARSE_CORRELATIONS[0]).nonzero()[:, 0]
    correlations, transforms = _refine_transforms(small[0][rows], small[1][rows], transforms[rows])
    is_match, results = correlations >= MIN_COARSE_CORRELATIONS[1], torch.zeros(len(first))
    rows, transforms = rows[is_match], transforms[is_match]
    source, target, mask = _resample(source[rows], transforms), target[rows], _get_mask(transforms)
    details = [
        _standardize(_resample(x, identity, SIZE, 0.8) - _resample(x, identity, SIZE, 2), mask)
        for x in (source, target)
    ]
    # The overlap must be a large part of both images.
    overlap = mask.mean((1, 2, 3)) * transforms[:, :, 0].prod(dim=1).clamp(max=1)
    results[rows] = (details[0] * details[1]).sum((1, 2, 3)) * (overlap >= MIN_OVERLAP)
    return results.numpy()


def convert_images(pixels: Pixels, max_size: int) -> Tensor:
    """Return (N, H, W, channels) `pixels` as (N, channels, H, W) floats of at most `max_size`."""
    images = torch.tensor(pixels).permute(0, 3, 1, 2)
    if images.shape[-1] > max_size:  # In uint8, this is much faster than any later step.
        images = interpolate(images, max_size, mode="bilinear", antialias=True)
    return images.contiguous().float()


def find_content(images: Tensor) -> list[Tensor]:
    """Return which of the (N, H) rows and of the (N, W) columns of `images` are not uniform."""
    return [(images.amax(x) - images.amin(x)).amax(1) > BORDER_TOLERANCE for x in (3, 2)]


def _crop_borders(images: Tensor) -> Tensor:
    """Return SIZE x SIZE images without uniform borders, which preprocessing may have added."""
    intervals = []
    for is_content in find_content(images):
        start, end = (x.byte().argmax(dim=1) / x.shape[1] for x in (is_content, is_content.flip(1)))
        intervals.append(torch.stack([1 - start - end, start - end], dim=1))
    width = 0.5 * max(1, images.shape[-1] / SIZE)
    return _resample(images, torch.stack(intervals, dim=1), SIZE, width)


def _get_coordinates(size: int) -> Tensor:
    """The centers of `size` pixels."""
    return (2 * torch.arange(size) + 1) / size - 1


def _transform_coordinates(intervals: Tensor, size: int) -> Tensor:
    return intervals[..., :1] * _get_coordinates(size) + intervals[..., 1:]


def _create_samplers(intervals: Tensor, size: int, source_size: int, width: float) -> Tensor:
    """Return a (size, source_size) Gaussian filter of `width` pixels for each (scale, shift)."""
    distances = _transform_coordinates(intervals, size)[..., None] - _get_coordinates(source_size)
    # The clamp avoids denormal numbers, which are slow.
    return (distances * (source_size / 2 / width)).square_().clamp_(max=60).mul_(-0.5).softmax(-1)


def _resample(images: Tensor, transforms: Tensor, size: int = SIZE, width: float = 0.5) -> Tensor:
    """Sample the (N, channels, H, W) `images` at scale * coordinate + shift."""
    y, x = _create_samplers(transforms, size, images.shape[-1], width)[:, :, None].unbind(1)
    return y @ images @ x.mT


def _get_mask(transforms: Tensor, size: int = SIZE) -> Tensor:
    """Return (N, 1, size, size): 1 for the pixels that are not near the edge of either image."""
    is_inside = _transform_coordinates(transforms, size).abs() < 1 - 4 / size
    y, x = (is_inside & (_get_coordinates(size).abs() < 1 - 4 / size)).float().unbind(1)
    return y[:, None, :, None] * x[:, None, None]


def _standardize(images: Tensor, mask: Tensor) -> Tensor:
    """Return `images` with zero mean and unit norm within `mask`, and 0 outside it."""
    mean = (images * mask).sum((2, 3), True) / mask.sum((2, 3), True).clamp(min=1)
    centered = (images - mean) * mask
    # A norm below one gray level is rounding noise.
    return centered / centered.square().sum((1, 2, 3), True).sqrt().clamp(min=1)


def _search_transforms(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest correlations on a grid of transforms, and those transforms."""
    intervals = torch.tensor([
        (scale, step * SHIFT_STEP)
        for scale in SCALES
        for step in range(-5, 6)
        if abs(step * SHIFT_STEP) <= abs(1 - scale) + 1.5 * SHIFT_STEP
    ])  # fmt: skip
    fraction = torch.tensor([TEMPLATE_FRACTION, 1])
    samplers = _create_samplers(fraction * intervals, TEMPLATE_SIZE, SEARCH_SIZE, 0.5)
    template = _resample(target, torch.tensor([[[TEMPLATE_FRACTION, 0]] * 2]), TEMPLATE_SIZE)
    template = _standardize(template, torch.ones_like(template))
    source = source - source.mean((2, 3), True)
    # The filters are separable, so no crop is computed.
    products = (samplers @ source).flatten(2) @ (template @ samplers).flatten(2).mT
    weights = samplers.mean(dim=1)
    means, squares = (weights @ x[:, 0] @ weights.T for x in (source, source.square()))
    norms = TEMPLATE_SIZE * (squares - means.square()).clamp(min=0.01).sqrt()
    correlations, best = (products / norms).flatten(1).max(dim=1)
    return correlations, intervals[torch.stack(torch.unravel_index(best, norms.shape[1:]), dim=1)]


def _refine_transforms(source: Tensor, target: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """Lucas-Kanade: Gauss-Newton steps on the squared difference of the standardized images."""
    coordinates = _get_coordinates(SEARCH_SIZE)
    for _ in range(REFINEMENT_STEPS):
        mask = _get_mask(transforms, SEARCH_SIZE)
        images = _resample(source, transforms, SEARCH_SIZE)
        warped, expected = _standardize(images, mask), _standardize(target, mask)
        norms = (images * warped).sum((1, 2, 3), True).clamp(min=1)
        gradients = torch.gradient(images / norms, spacing=2 / SEARCH_SIZE, dim=(2, 3))
        dy, dx = (mask * gradient for gradient in gradients)
        jacobian = torch.cat([dy * coordinates[:, None], dy, dx * coordinates, dx], 1).flatten(2)
        hessian = jacobian @ jacobian.mT + 0.01 * torch.eye(4)
        step = torch.linalg.solve(hessian, jacobian @ (expected - warped).flatten(2).mT)
        transforms = transforms + step.reshape(-1, 2, 2).clamp(-0.2, 0.2) * transforms[:, :, :1]
    return (warped * expected).sum((1, 2, 3)), transforms

import numpy as np
import pytest
import torch

from hffsl.config.schema import AugmentParams
from hffsl.imaging.dihedral import apply_dihedral_transform
from hffsl.training.augment import apply_transforms, sample_transforms
from tests.support.images import make_drawing

NO_AUGMENTATION = AugmentParams(rotate=0, scale=0, shear=0, shift=0)


def convert_to_tensor(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()


def augment_images(images, params, transform_index=0):
    return apply_transforms(
        images, sample_transforms(torch.full((len(images),), transform_index), params)
    )


@pytest.mark.parametrize("transform_index", range(8))
def test_apply_transforms_matches_apply_dihedral_transform(transform_index):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), dtype=np.uint8)
    result = augment_images(convert_to_tensor(pixels), NO_AUGMENTATION, transform_index)
    expected = convert_to_tensor(apply_dihedral_transform(pixels, transform_index))
    assert torch.allclose(result, expected, atol=0.01)


def test_sampled_transforms_differ_per_image_and_preserve_background():
    torch.manual_seed(0)
    pixels = np.array(make_drawing("a", 0))[None, :, :, None]
    result = augment_images(convert_to_tensor(np.repeat(pixels, 2, axis=0)), AugmentParams())
    assert not torch.allclose(result[0], result[1], atol=10)
    background = augment_images(torch.full((9, 1, 8, 8), 255.0), AugmentParams(rotate=45))
    assert background.min() > 254.9


def test_elastic_transform_is_smooth_with_requested_displacement_std():
    torch.manual_seed(0)
    x_coordinates = torch.arange(64.0).expand(200, 1, 64, 64)
    params = NO_AUGMENTATION.model_copy(update={"elastic": 0.03})
    displacements = augment_images(x_coordinates, params) - x_coordinates
    column = displacements[:, 0, :, 21]  # Row 21 and column 21 contain control points.
    assert column[:, 21].std().item() == pytest.approx(0.03 * 64, rel=0.2)
    assert column.diff(n=2).abs().mean() > 1e-3
    assert column.diff().abs().max() < 1

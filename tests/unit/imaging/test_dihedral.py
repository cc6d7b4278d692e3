import numpy as np
import pytest

from hffsl.imaging.dihedral import apply_dihedral_transform, compose_with_rotations

RANDOM_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("transform_index", range(8))
@pytest.mark.parametrize("rotation_count", range(4))
def test_compose_with_rotations_equals_sequential_transforms(rotation_count, transform_index):
    expected = apply_dihedral_transform(
        apply_dihedral_transform(RANDOM_PIXELS, rotation_count), transform_index
    )
    composed_index = compose_with_rotations(np.array(rotation_count), transform_index)
    assert (apply_dihedral_transform(RANDOM_PIXELS, composed_index) == expected).all()

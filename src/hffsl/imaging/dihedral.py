"""The eight symmetries of a square image.

Transform t is t % 4 counterclockwise 90-degree rotations, followed by a horizontal flip if t >= 4.
"""

import numpy as np
from numpy.typing import NDArray

# By their names in `imprint.views` and `class_poses`.
TRANSFORM_SETS = {"upright": (0,), "mirror": (0, 4), "turns": (0, 1, 2, 3), "all": tuple(range(8))}


def apply_dihedral_transform[T: np.generic](pixels: NDArray[T], transform: int) -> NDArray[T]:
    """Return a copy of the (N, H, W, channels) `pixels` with `transform` applied."""
    rotated = np.rot90(pixels, transform % 4, axes=(1, 2))
    return np.ascontiguousarray(rotated[:, :, ::-1] if transform >= 4 else rotated)


def compose_with_rotations(rotations: NDArray[np.int64], transform: int) -> NDArray[np.int64]:
    """Return the transforms that equal `rotations` 90-degree rotations and then `transform`."""
    return (rotations + transform) % 4 + transform // 4 * 4

"""From the network's output for each view of an image to the embedding that a head scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hffsl.imaging.dihedral import TRANSFORM_SETS
from hffsl.models.arrays import FloatArray, convert_like, normalize_rows

if TYPE_CHECKING:
    from torch import Tensor


class Whitening(NamedTuple):
    """The field names are stored in classes.safetensors."""

    center: FloatArray
    matrix: FloatArray

    def __call__[Array: (FloatArray, Tensor)](self, embeddings: Array) -> Array:
        """Return the (N, D) `embeddings` whitened and L2-normalized."""
        center, matrix = (convert_like(values, embeddings) for values in self)
        whitened: Array = (embeddings - center) @ matrix
        return normalize_rows(whitened)


@dataclass(frozen=True)
class EmbeddingTransform:
    views: str = "upright"
    """A key of TRANSFORM_SETS."""
    normalizes_views: bool = True
    whitening: Whitening | None = None
    augmented_copies: int = 0
    """A support image is imprinted as the mean embedding of itself and this many copies."""

    @property
    def dihedral_transforms(self) -> tuple[int, ...]:
        return TRANSFORM_SETS[self.views]

    @property
    def view_count(self) -> int:
        return len(self.dihedral_transforms)

    def __call__[Array: (FloatArray, Tensor)](self, features: Array) -> Array:
        """Concatenate and whiten the (N, views, d) `features` to (N, views * d) embeddings."""
        features = normalize_rows(features) if self.normalizes_views else features
        _, view_count, dim = features.shape
        # With this factor, a dot product is the mean of the views' dot products.
        embeddings = features.reshape(-1, view_count * dim) / float(view_count**0.5)
        return self.whitening(embeddings) if self.whitening else embeddings

"""Groups images that are of no known class into suggested new classes."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from hffsl.models.arrays import FloatArray, normalize_rows
from hffsl.models.support_index import SupportIndex

MIN_GROUP_SIZE = 3
# The lowest mean cosine within a group, relative to that within a typical class.
RELATIVE_COSINE = 0.7
# For a model without two images of a class.
DEFAULT_MIN_COSINE = 0.4
MAX_REFERENCE_CLASSES = 200


def estimate_group_cosine(index: SupportIndex | None) -> float:
    """Return the `min_cosine` of `group_images` for the embeddings of the model with `index`."""
    if index is None or not len(labels := np.flatnonzero(np.bincount(index.labels) > 1)):
        return DEFAULT_MIN_COSINE
    cosines = []
    for label in labels[-MAX_REFERENCE_CLASSES:]:  # The last classes are novel ones.
        values = normalize_rows(index.codes[index.labels == label].astype(np.float32))
        cosines.append((values @ values.T)[np.triu_indices(len(values), 1)].mean())
    return RELATIVE_COSINE * float(np.median(cosines))


def group_images(embeddings: FloatArray, min_cosine: float) -> list[list[int]]:
    """Return the rows of each group of the (N, D) `embeddings`, by average linkage, largest first.

    A row that is in no group of MIN_GROUP_SIZE is omitted.
    """
    if len(embeddings) < MIN_GROUP_SIZE:
        return []
    unit = normalize_rows(embeddings)
    distances = (1 - unit @ unit.T)[np.triu_indices(len(unit), 1)].clip(0)
    labels = fcluster(linkage(distances, "average"), 1 - min_cosine, "distance")
    groups = (np.flatnonzero(labels == label).tolist() for label in np.unique(labels))
    return sorted((rows for rows in groups if len(rows) >= MIN_GROUP_SIZE), key=len, reverse=True)

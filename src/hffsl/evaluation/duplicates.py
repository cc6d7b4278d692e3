"""Near-duplicate images, such as resized or re-encoded copies, found by their embeddings."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from torch import Tensor

# The largest cosine distance of near-duplicates, relative to the median one between classes.
RELATIVE_DISTANCE = 0.06
# The same, relative to the typical distance within a class.
RELATIVE_CLASS_DISTANCE = 0.25
MAX_REFERENCE_IMAGES = 512
# The rounding error of a cosine in float32, so that identical embeddings always match.
COSINE_ERROR = 1e-5


def estimate_duplicate_cosine(embeddings: Tensor, labels: "pd.Series[str]") -> float:
    """Return the minimum cosine of near-duplicates, for the network that gave the `embeddings`.

    Args:
        embeddings: (N, D) unwhitened unit embeddings of two or more classes.
        labels: Their N class names.
    """
    step = len(labels) // MAX_REFERENCE_IMAGES + 1
    embeddings, classes = embeddings[::step], torch.tensor(pd.factorize(labels.iloc[::step])[0])
    distances = 1 - (embeddings @ embeddings.T)[classes[:, None] != classes]
    return 1 - max(COSINE_ERROR, RELATIVE_DISTANCE * float(distances.median().nan_to_num()))


def tighten_duplicate_cosine(min_cosine: float, class_distance: float) -> float:
    """Raise `min_cosine` where different images of a class are only `class_distance` apart."""
    return max(min_cosine, 1 - max(COSINE_ERROR, RELATIVE_CLASS_DISTANCE * class_distance))


def count_copies(embeddings: Tensor, originals: Tensor, min_cosine: float) -> int:
    """Count the (N, D) unit `embeddings` of one class that duplicate any of (M, D) `originals`."""
    if len(embeddings) > 1:
        class_distance = float(torch.pdist(embeddings).median()) ** 2 / 2
        min_cosine = tighten_duplicate_cosine(min_cosine, class_distance)
    return int(((embeddings @ originals.T).amax(dim=1) >= min_cosine).sum())


def group_near_duplicates(embeddings: Tensor, min_cosine: float) -> NDArray[np.int32]:
    """Return an (N,) group index, from 0, for the (N, D) unit `embeddings` of one class."""
    is_duplicate = torch.cat([rows @ embeddings.T >= min_cosine for rows in embeddings.split(1024)])
    if not is_duplicate.triu(diagonal=1).any():  # The common case, which this makes faster.
        return np.arange(len(embeddings), dtype=np.int32)
    return np.asarray(connected_components(is_duplicate.numpy(), directed=False)[1])

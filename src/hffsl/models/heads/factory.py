"""Loads a stored head. Only a baseline needs torch."""

from typing import Any

import numpy as np

from hffsl.models.arrays import FloatArray
from hffsl.models.heads.base import Head
from hffsl.models.heads.cosine import CosineHead

COSINE_METHODS = ("am-softmax", "cross-entropy")


def load_head(tensors: dict[str, FloatArray], manifest: dict[str, Any], network_dim: int) -> Head:
    """Invert `Head.get_state`. `network_dim` is the embedding dimension of one view."""
    method = manifest.get("method", Head.method)
    if method not in COSINE_METHODS:
        from hffsl.models.heads.baselines import BASELINES
        from hffsl.models.heads.support import SupportHead

        baseline = BASELINES[method](network_dim, manifest["scale"])
        return SupportHead.from_state(tensors, method, baseline)
    statistics = None
    if "image_counts" in manifest:
        statistics = np.array([manifest["image_counts"], manifest["sum_norms"]], np.float32).T
    return CosineHead(tensors["weights"], method, manifest["balance"], statistics)

import math

import numpy as np
import pytest
import torch

from hffsl.imaging.decode import Preprocessing
from hffsl.models.backbones.pooling import CENTER_STD, CenterPool
from hffsl.models.network import Architecture
from hffsl.models.torch_network import TorchNetwork


def test_center_pool_has_gaussian_weights_that_sum_to_one():
    weights = CenterPool()(torch.eye(15).view(1, 15, 3, 5)).view(3, 5)
    assert weights.sum() == pytest.approx(1)
    assert weights[0, 0] / weights[1, 2] == pytest.approx(math.exp(-1 / CENTER_STD**2))
    torch.testing.assert_close(weights, weights.flip(0, 1))


@pytest.mark.parametrize(
    ("backbone", "is_changed"),
    [("test_convnext", True), ("test_resnet", True), ("test_vit", False)],
)
def test_center_pooling_changes_features_of_cnn_only(backbone, is_changed):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 128, 128, 3), np.uint8)
    features = []
    for pooling in ("mean", "center"):
        torch.manual_seed(0)
        architecture = Architecture(backbone, 8, None, pooling=pooling)
        features.append(TorchNetwork(architecture, Preprocessing(128, True, "pad")).embed(pixels))
    assert np.allclose(*features, atol=1e-5) != is_changed

"""Loading a backbone from a timm model directory, and its pixel statistics."""

import shutil

import numpy as np
import pytest
import torch

from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.models.backbones.factory import build_backbone
from hffsl.models.network import Architecture
from hffsl.models.torch_network import TorchNetwork
from tests.support.images import make_drawing
from tests.support.models import save_timm_model

PREPROCESSING = Preprocessing(32, color=True, fit="crop")


def load_network(model_directory):
    return TorchNetwork(Architecture(str(model_directory), 8, None), PREPROCESSING, pretrained=True)


def test_network_from_directory_matches_timm_features(tmp_path):
    torch.manual_seed(0)
    module = save_timm_model(tmp_path, "test_vit", img_size=32, depth=2)
    network = load_network(tmp_path)
    pixels = np.stack([PREPROCESSING.decode(make_drawing(label, 0)) for label in "abc"])
    normalized = (torch.from_numpy(pixels).permute(0, 3, 1, 2) - network.mean) / network.std
    expected = module(normalized).detach().numpy()
    assert network.embed(pixels) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (shutil.rmtree, "Config file not found"),
        (lambda path: (path / "config.json").write_text("{}"), "not that of a timm model"),
        (lambda path: (path / "model.safetensors").unlink(), "No suitable checkpoints"),
        (lambda path: (path / "model.safetensors").write_text("cut"), "could not be loaded"),
    ],
    ids=["missing directory", "invalid config", "missing weights", "corrupt weights"],
)
def test_network_from_invalid_directory_raises_with_path(corrupt_directory, message, tmp_path):
    model_directory = tmp_path / "model"
    save_timm_model(model_directory, "test_convnext")
    corrupt_directory(model_directory)
    with pytest.raises(HffslError, match=message) as error:
        load_network(model_directory)
    assert str(model_directory) in str(error.value)


@pytest.mark.parametrize(
    ("name", "expected_mean"),
    [("efficientnet_v2_l", [0.5, 0.5, 0.5]), ("squeezenet1_1", [0.485, 0.456, 0.406])],
)
def test_torchvision_backbone_uses_pixel_statistics_of_its_weights(name, expected_mean):
    with torch.device("meta"):
        backbone = build_backbone(f"torchvision/{name}", [], PREPROCESSING, 8, pretrained=False)
    assert backbone.mean == expected_mean

"""The `photos` preset, with pretrained backbones from local timm model directories."""

import shutil

import numpy as np
import pytest
import timm
import torch

import hffsl
from hffsl.config.io import apply_overrides, load_preset, write_params
from hffsl.models.torch_network import TorchNetwork
from hffsl.pipeline.runner import run_stage
from tests.support.images import write_class
from tests.support.models import save_timm_model
from tests.support.workspaces import MODEL_STAGES, list_stages_through, read_metrics


@pytest.fixture
def workspace(workspace):
    """A workspace with the `photos` preset, except for smaller backbones and images."""
    torch.manual_seed(0)
    save_timm_model(workspace.root / "weights/vit", "test_vit", depth=4)
    save_timm_model(workspace.root / "weights/conv", "test_convnext")
    overrides = {"image.size": 32, "pretrain.backbone": "weights/vit + ./weights/conv"}
    write_params(apply_overrides(load_preset("photos"), overrides), workspace.params_file)
    return workspace


def test_candidate_without_base_classes_fits_all_images_and_is_self_contained(workspace):
    shutil.rmtree(workspace.data / "base")
    write_class(workspace.data, "single", image_count=1)
    for stage in ("preflight", *MODEL_STAGES):
        run_stage(stage, workspace)
    shutil.rmtree(workspace.root / "weights")

    model = hffsl.load(workspace.candidate)
    files = [file for file in workspace.data.rglob("*.png") if "val" not in file.parent.name]
    labels = [prediction.label for prediction in model.predict(files)]
    assert labels == [file.parent.name for file in files]
    assert read_metrics(workspace)["imprinted"]["novel_top1"] > 50
    weight_norms = dict(zip(model.classes, np.linalg.norm(model.head.weights, axis=1), strict=True))
    assert weight_norms["single"] > weight_norms["novel-00"]


def test_pretrain_updates_last_block_and_freezes_first_block(workspace):
    for stage in list_stages_through("pretrain"):
        run_stage(stage, workspace)
    trained = TorchNetwork.from_network(hffsl.load(workspace.pretrained).network).get_parts()[0]
    original = timm.create_model(f"local-dir:{workspace.root}/weights/vit", pretrained=True)
    is_unchanged = [
        torch.equal(trained_block.mlp.fc2.weight, original_block.mlp.fc2.weight)
        for trained_block, original_block in zip(trained.blocks, original.blocks, strict=True)
    ]
    assert (is_unchanged[0], is_unchanged[-1]) == (True, False)


def test_preflight_changes_pretrain_fingerprint_only_if_backbone_weights_change(workspace):
    fingerprints = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        save_timm_model(workspace.root / "weights/conv", "test_convnext")
        run_stage("preflight", workspace)
        fingerprints.append((workspace.fingerprints / "pretrain").read_text())
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]

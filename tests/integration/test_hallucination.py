"""Feature regularization and hallucination in the stages."""

import shutil

import numpy as np
import pandas as pd
import pytest

import hffsl
from hffsl.pipeline.spec import STAGES
from hffsl.utils.hashing import hash_directory
from tests.support.images import make_drawing
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import list_stages_through, read_metrics, run_stages

LOW_SHOT_PARAMS = {
    "split": {"shots": 1},
    "pretrain": {"method": "cross-entropy", "shrink": "sgm", "shrink_weight": 0.002},
    "finetune": {"tune": "weights", "start": "random", "replay": "all", "balance": True}
    | {"epochs": 10, "head_lr": 0.03, "hallucinate": {"count": 5, "steps": 20}},
}


def test_pretrain_with_l2_regularizer_reduces_feature_norm(workspace):
    def measure_feature_norm(**overrides):
        run_stages(workspace, ["pretrain"], pretrain={"method": "cross-entropy", **overrides})
        model = hffsl.load(workspace.pretrained)
        pixels = model.network.preprocessing.decode(make_drawing("base-00", 0))
        return np.linalg.norm(model.network.embed(pixels[None].copy()))

    run_stages(workspace, list_stages_through("split"))
    assert measure_feature_norm(shrink="l2", shrink_weight=0.2) < measure_feature_norm() / 2


def test_model_with_hallucination_is_promoted_and_generator_is_cached(workspace, empty_store):
    shutil.copy(empty_store, workspace.root)
    assert run_stages(workspace, STAGES, **LOW_SHOT_PARAMS)["promote"].startswith("promoted")
    assert "shrink" in pd.read_csv(workspace.pretrain_curve)
    metrics = read_metrics(workspace)["finetuned"]
    for task in ("joint_novel", "joint_base", "joint"):
        assert 50 < metrics[f"{task}_top1"] <= metrics[f"{task}_top5"]
    [prediction] = hffsl.load(workspace.finetuned).predict(make_drawing("novel-03", 50))
    assert prediction.label == "novel-03"

    [generator_file] = workspace.cache.glob("generators/*/*.safetensors")
    model_digest, modified_ns = (
        hash_directory(workspace.finetuned),
        generator_file.stat().st_mtime_ns,
    )
    run_stages(workspace, ["finetune"], **LOW_SHOT_PARAMS)
    assert hash_directory(workspace.finetuned) == model_digest
    assert generator_file.stat().st_mtime_ns == modified_ns

    without_hallucination = {"finetune": LOW_SHOT_PARAMS["finetune"] | {"hallucinate": {}}}
    run_stages(workspace, ["finetune"], **LOW_SHOT_PARAMS | without_hallucination)
    assert hash_directory(workspace.finetuned) != model_digest


def test_hallucination_supports_normalized_embeddings_and_requires_base_classes(workspace):
    sections = {
        "imprint": {"views": "mirror", "whiten": True, "balance": True},
        "finetune": {"tune": "weights", "hallucinate": {"count": 8, "steps": 20}},
    }
    run_stages_without_plots(workspace, **sections)
    assert read_metrics(workspace)["finetuned"]["novel_top1"] > 80
    shutil.rmtree(workspace.data / "base")
    with pytest.raises(hffsl.HffslError, match="hallucinate needs two base classes"):
        run_stages(workspace, **sections)

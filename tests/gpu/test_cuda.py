"""Training and prediction on CUDA, without DVC, MLflow, Prefect or Great Expectations."""

from functools import partial

import numpy as np
import pytest
import torch

import hffsl
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.discovery import find_sources
from hffsl.data.image_cache import ImageCache
from hffsl.data.index import add_ingestion_order, build_dataset_index
from hffsl.imaging.decode import Preprocessing
from hffsl.inference.classifier import Classifier
from hffsl.pipeline.artifacts import write_table
from hffsl.pipeline.launcher import launch_stage
from hffsl.training import trainer
from hffsl.utils.hashing import hash_directory
from tests.support.images import make_drawing
from tests.support.models import CLASS_IMAGES, make_classifier, save_timm_model, train_network
from tests.support.workspaces import interrupt_training, make_params, read_metrics, run_stages

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
BASELINE = {"embedding_dim": 16, "head_lr": 0.003, "episode": {"confusable": True}}
RECIPES = {
    "default": {},
    "two resize modes": {"image": {"fit": "ink+pad"}, "imprint": {"views": "turns", "hubs": 0.4}},
    "best epoch": {"pretrain": {"choose_epoch": True, "augment": {"elastic": 0.02}}},
    "weight interpolation": {"finetune": {"restrain": True, "class_poses": "mirror"}},
    "learned weights": {"imprint": {"base_weights": "learned"}, "finetune": {"reimprint": False}},
    "whitening": {
        "split": {"shots": "all"},
        "imprint": {"whiten": True, "balance": True},
        "finetune": {"tune": "weights"},
    },
    "hallucination": {
        "pretrain": {"method": "cross-entropy", "shrink": "sgm", "shrink_weight": 0.002},
        "finetune": {"tune": "weights", "hallucinate": {"count": 8, "steps": 20}},
    },
    **{
        method: {"pretrain": {"method": method, "choose_epoch": True, **BASELINE}}
        for method in ("pn", "mn", "pmn", "r2d2")
    },
}
TRAINING_STAGES = ("split", "pretrain", "imprint", "finetune")
# The workspace has no class novel-12 or novel-13.
QUERY_LABELS = [f"novel-{index % 14:02}" for index in range(1400)]
QUERIES = [make_drawing(label, 100 + index) for index, label in enumerate(QUERY_LABELS)]


def run_pipeline(workspace, stages=TRAINING_STAGES, **sections):
    """Index data/ and fill the image cache without DVC, and then run `stages` on CUDA."""
    preprocessing = Preprocessing(**make_params(**sections).image.model_dump())
    cache = ImageCache(
        workspace.cache, preprocessing, partial(find_sources, workspace.data, "data")
    )
    dataset_index = build_dataset_index(resolve_layout(cache.scan_sources()).images, None)
    write_table(add_ingestion_order(dataset_index, None), workspace.dataset_index)
    run_stages(workspace, stages, workers={"device": "cuda"}, **sections)


def compute_novel_top1(model):
    """Remove the base classes of `model`, and return its accuracy on QUERIES in percent."""
    model.remove_classes([name for name in model.classes if name.startswith("base")])
    pairs = zip(model.predict(QUERIES), QUERY_LABELS, strict=True)
    return 100 * np.mean([p.label == label for p, label in pairs if label in model.classes])


def load_on_both_devices(model_directory):
    """Return the model on CUDA and on the CPU, with a threshold that rejects some of QUERIES."""
    model, reference = hffsl.load(model_directory), Classifier.load(model_directory, "cpu")
    assert model.network.device.type == "cuda"
    # The middle of the widest gap, so that float32 rounding cannot change `known`.
    scores = np.sort([prediction.familiarity for prediction in reference.predict(QUERIES)])[200:400]
    gap_index = np.diff(scores).argmax()
    model.threshold = reference.threshold = scores[gap_index : gap_index + 2].mean()
    return model, reference


def assert_same_predictions(model, reference, score_tolerance):
    predictions, expected = model.predict(QUERIES), reference.predict(QUERIES)
    assert [(p.label, p.known) for p in predictions] == [(p.label, p.known) for p in expected]
    scores = [prediction.score for prediction in predictions]
    assert scores == pytest.approx([p.score for p in expected], abs=score_tolerance)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_trains_on_cuda_and_predicts_as_on_cpu(recipe, workspace):
    run_pipeline(workspace, **RECIPES[recipe])
    model, reference = load_on_both_devices(workspace.finetuned)
    np.testing.assert_allclose(model.embed(QUERIES), reference.embed(QUERIES), atol=2e-5)
    probabilities = model.predict_proba(QUERIES)
    np.testing.assert_allclose(probabilities, reference.predict_proba(QUERIES), atol=1e-3)
    assert_same_predictions(model, reference, score_tolerance=1e-3)
    assert compute_novel_top1(model) > 80


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_is_evaluated_on_cuda(recipe, workspace):
    run_pipeline(workspace, [*TRAINING_STAGES, "evaluate"], **RECIPES[recipe])
    assert read_metrics(workspace)["finetuned"]["novel_top1"] > 80
    model, reference = hffsl.load(workspace.candidate), Classifier.load(workspace.candidate, "cpu")
    assert_same_predictions(model, reference, score_tolerance=1e-3)


def test_fit_returns_accurate_model_on_cuda(workspace):
    model = hffsl.fit(workspace.data, "drawings", {"pretrain.epochs": 8, "pretrain.batch_size": 48})
    assert model.network.device.type == "cuda"
    assert compute_novel_top1(model) > 80


def test_concurrent_batches_match_cpu(workspace, monkeypatch):
    run_pipeline(workspace)
    monkeypatch.setattr("hffsl.utils.concurrency.BATCH_PIXELS", 8 * 32 * 32)
    assert_same_predictions(*load_on_both_devices(workspace.finetuned), score_tolerance=1e-3)


@pytest.mark.parametrize(
    "owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"]
)
def test_embed_matches_cpu_when_application_enables_tf32(owner):
    model = make_classifier(size=64)
    expected = model.embed(CLASS_IMAGES * 64)
    model.network.move_to(CUDA)
    owner.fp32_precision = "tf32"
    try:
        np.testing.assert_allclose(model.embed(CLASS_IMAGES * 64), expected, atol=2e-5)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        owner.fp32_precision = "none"


def test_joined_timm_backbones_train_on_cuda(workspace):
    torch.manual_seed(0)
    save_timm_model(workspace.root / "vit", "test_vit", depth=2)
    save_timm_model(workspace.root / "conv", "test_convnext")
    pretrain = {"backbone": "./vit + ./conv", "pretrained": True, "embedding_dim": None}
    pretrain |= {"optimizer": "adamw", "lr": 0.001, "frozen": 0.5}
    run_pipeline(workspace, image={"color": True}, pretrain=pretrain, **RECIPES["whitening"])
    model, reference = load_on_both_devices(workspace.finetuned)
    np.testing.assert_allclose(model.embed(QUERIES), reference.embed(QUERIES), atol=2e-4)
    assert compute_novel_top1(model) > 50


def test_compiled_training_learns(workspace, monkeypatch):
    monkeypatch.setattr(trainer, "MIN_COMPILED_STEPS", 1)
    run_pipeline(workspace)
    assert compute_novel_top1(hffsl.load(workspace.finetuned)) > 80


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_loss_decreases_in_each_dtype(dtype, monkeypatch):
    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda _: dtype)
    _, curve = train_network(device=CUDA)
    assert curve[-1]["loss"] < curve[0]["loss"] / 2


def test_loss_decreases_with_sampled_classes(monkeypatch):
    monkeypatch.setattr("hffsl.training.objectives.classification.MAX_DENSE_CLASSES", 9)
    _, curve = train_network(device=CUDA)
    assert curve[-1]["loss"] < curve[0]["loss"] / 2


def test_same_seed_gives_same_embeddings():
    first, second = (train_network(seed=1, device=CUDA)[0] for _ in range(2))
    assert np.array_equal(first, second)


def test_resumed_training_matches_uninterrupted_weights(workspace):
    run_pipeline(workspace, ["split", "pretrain"])
    expected = hash_directory(workspace.pretrained)
    interrupt_training(workspace, "pretrain")
    assert "resumed after 5" in run_stages(workspace, ["pretrain"])["pretrain"]
    assert hash_directory(workspace.pretrained) == expected


def test_pretraining_runs_under_torchrun_with_nccl(workspace):
    run_pipeline(workspace, ["split"])
    params = make_params(workers={"processes": torch.cuda.device_count()})
    result = launch_stage("pretrain", workspace, params)
    assert result.message.startswith("24 base classes, 32 steps")


def test_more_processes_than_gpus_raises(workspace):
    with pytest.raises(hffsl.HffslError, match=r"workers\.processes is \d+, but .* GPUs"):
        run_stages(workspace, ["pretrain"], workers={"processes": torch.cuda.device_count() + 1})


def test_model_on_cuda_is_extended_saved_and_exported(workspace, tmp_path):
    from hffsl.export.onnx import write_onnx_graph

    run_pipeline(workspace)
    model = hffsl.load(workspace.finetuned)
    model.add_classes({"added": make_drawing("added", 0)})
    model.add_images({"added": [make_drawing("added", index) for index in (1, 2)]})
    assert model.predict(make_drawing("added", 9))[0].label == "added"
    model.save(tmp_path / "model")
    model, _ = load_on_both_devices(tmp_path / "model")
    write_onnx_graph(model, tmp_path / "model.onnx")
    assert_same_predictions(model, hffsl.load_onnx(tmp_path / "model.onnx"), score_tolerance=1e-3)

"""The selection and the quantization of the network, with small random timm backbones."""

import json
import shutil
from dataclasses import replace

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hffsl
from hffsl.config.io import apply_overrides, load_preset, write_params
from hffsl.evaluation import network_selection
from hffsl.export.exporter import export_model
from hffsl.imaging.decode import Preprocessing
from hffsl.models.network import Architecture
from hffsl.models.torch_network import TorchNetwork
from hffsl.pipeline.runner import run_stage
from hffsl.training import quantization
from hffsl.workspace.paths import Workspace
from tests.support.commands import run_python_without
from tests.support.images import make_drawing, write_class
from tests.support.models import save_timm_model
from tests.support.workspaces import (
    MODEL_STAGES,
    copy_workspace,
    create_stage_workspace,
    read_metrics,
    read_samples,
)

OVERRIDES = {"image.size": 32, "pretrain.backbone": "./vit + ./conv", "pretrain.epochs": 0}
QUERIES = [make_drawing(f"novel-{index % 12:02}", 100 + index) for index in range(40)]


def run_imprint(workspace, stages=("validate", "split", "imprint"), **overrides):
    """Run `stages`, and return the stored selection."""
    params = apply_overrides(load_preset("photos"), OVERRIDES | overrides)
    write_params(params, workspace.params_file)
    for stage in stages:
        run_stage(stage, workspace)
    return json.loads(workspace.network_selection.read_bytes())


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """12 novel classes, and a candidate on the fast network."""
    workspace = create_stage_workspace(tmp_path_factory.mktemp("selection"))
    shutil.rmtree(workspace.data / "base")
    torch.manual_seed(0)
    save_timm_model(workspace.root / "vit", "test_vit", depth=6)
    save_timm_model(workspace.root / "conv", "test_convnext")
    run_imprint(workspace, MODEL_STAGES[:4], **{"imprint.network": "accurate"})
    run_imprint(workspace, MODEL_STAGES[3:], **{"imprint.network": "fast"})
    return Workspace(workspace.root)


@pytest.fixture
def workspace(template, tmp_path):
    return copy_workspace(template, tmp_path / "workspace")


@pytest.fixture
def error_rates(monkeypatch):
    """The fraction of images that each candidate misclassifies, instead of cross-validation."""
    rates = {"accurate": 0, "fast": 0}

    def find_correct_images(model, dataset, sample, params):  # noqa: ARG001
        rate = rates["accurate" if " + " in model.network.architecture.backbone else "fast"]
        return pd.Series(np.arange(len(sample)) >= rate * len(sample), sample.index, float)

    monkeypatch.setattr(network_selection, "_find_correct_images", find_correct_images)
    return rates


def test_fast_network_is_smallest_backbone_in_int8(template):
    manifest = json.loads((template.candidate / "model.json").read_bytes())
    assert manifest["architecture"]["backbone"] == "timm/test_convnext"
    assert (manifest["format_version"], manifest["augmented_copies"]) == (2, 6)
    assert manifest["image_counts"] == [8] * 12
    tensors = hffsl.load(template.candidate).network.get_tensors().values()
    assert any(tensor.dtype == np.int8 for tensor in tensors)


def test_prediction_does_not_depend_on_other_images_in_batch(template):
    model = hffsl.load(template.candidate)
    noise = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    alone = np.concatenate([model.embed(query) for query in QUERIES])
    np.testing.assert_allclose(model.embed([*noise, *QUERIES])[5:], alone, atol=1e-6)


def test_reported_accuracy_is_that_of_stored_model(workspace):
    run_imprint(
        workspace,
        MODEL_STAGES[1:2] + MODEL_STAGES[3:],
        **{"imprint.network": "fast", "split.shots": 1},
    )
    queries = read_samples(workspace).query("query and role == 'novel'")
    files = [workspace.root / file for file in queries["file"]]
    labels = [prediction.label for prediction in hffsl.load(workspace.candidate).predict(files)]
    metrics = read_metrics(workspace)
    expected = metrics[metrics["candidate"]]["novel_top1"]
    assert 100 * (queries["label"] == labels).mean() == pytest.approx(expected, abs=0.01)


def test_add_images_imprints_as_pipeline_does(template):
    model = hffsl.load(template.imprinted)
    support = read_samples(template).query("label == 'novel-03' and not query")
    model.add_classes({"again": [template.root / file for file in support["file"]]})
    expected = model.head.weights[model.classes.index("novel-03")]
    np.testing.assert_allclose(model.head.weights[-1], expected, atol=1e-5)
    model.transform = replace(model.transform, augmented_copies=0)
    model.add_classes({"no copies": [template.root / file for file in support["file"]]})
    assert not np.allclose(model.head.weights[-1], expected, atol=1e-3)


def test_exported_graph_and_pyfunc_agree_with_quantized_model(template, tmp_path):
    model = hffsl.load(template.candidate)
    export_model(model, tmp_path, onnx=True)
    exported = hffsl.load_onnx(tmp_path / "model.onnx")
    np.testing.assert_allclose(exported.embed(QUERIES), model.embed(QUERIES), atol=1e-5)
    files = sorted(template.data.glob("novel/*/*"))[::8]
    rows = mlflow.pyfunc.load_model(tmp_path).predict({"image": [x.read_bytes() for x in files]})
    assert rows["label"].tolist() == [prediction.label for prediction in model.predict(files)]
    assert "torch" not in (tmp_path / "requirements.txt").read_text()


@pytest.mark.parametrize("name", ["pretrained", "candidate"], ids=["float", "int8"])
def test_python_api_needs_no_torch(name, template, tmp_path):
    code = (
        "import hffsl; model = hffsl.load(sys.argv[1]); model.add_classes({'a': sys.argv[2]}); "
        "model.save(sys.argv[3]); print(hffsl.load(sys.argv[3]).predict(sys.argv[2])[0].top)"
    )
    arguments = (getattr(template, name), next(template.data.rglob("*.png")), tmp_path)
    process = run_python_without(("torch", "timm", "pandas"), code, *arguments)
    assert "label='a'" in process.stdout, process.stderr


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_load_rejects_quantized_model_without_its_graph(damage, workspace):
    file = workspace.candidate / "network.onnx"
    content = file.read_bytes()
    file.unlink()
    if damage == "truncated":
        file.write_bytes(content[:-9])
    with pytest.raises(hffsl.HffslError, match=r"corrupt.*network\.onnx"):
        hffsl.load(workspace.candidate)


def test_selection_cross_validates_both_candidates(workspace):
    selection = run_imprint(workspace)
    assert (selection["class_count"], selection["image_count"] > 40) == (12, True)
    assert selection["top1"].keys() == {"accurate", "fast"}
    assert min(selection["top1"].values()) > 100 / 12


def test_selection_is_kept_until_class_count_doubles(workspace, error_rates):
    assert run_imprint(workspace)["network"] == "fast"
    error_rates["fast"] = 0.1
    for index in range(11):
        write_class(workspace.data / "novel", f"new-{index}", image_count=3)
    assert run_imprint(workspace)["network"] == "fast"
    write_class(workspace.data / "novel", "new-11", image_count=3)
    selection = run_imprint(workspace)
    assert (selection["network"], selection["class_count"]) == ("accurate", 24)
    assert " + " in hffsl.load(workspace.imprinted).network.architecture.backbone


@pytest.mark.usefixtures("error_rates")
def test_accurate_network_is_selected_until_there_are_enough_classes(workspace, tmp_path):
    directories = sorted(workspace.data.glob("novel/*"))[9:]
    for directory in directories:
        directory.rename(tmp_path / directory.name)
    assert run_imprint(workspace)["network"] == "accurate"
    (tmp_path / directories[0].name).rename(directories[0])
    assert run_imprint(workspace)["network"] == "fast"


@pytest.mark.parametrize(("source_size", "expected_copies"), [(32, 2), (6, 0)])
def test_one_shot_classes_get_copies_only_of_sharp_images(source_size, expected_copies, workspace):
    for file in workspace.data.glob("novel/*/*.png"):
        image = Image.open(file).resize((source_size, source_size))
        file.unlink()
        if file.stem == "0":
            image.save(file)
    shutil.rmtree(workspace.data / "val")
    for _ in range(2):  # The second run keeps the stored selection.
        assert run_imprint(workspace)["network"] == "accurate"
        assert hffsl.load(workspace.imprinted).transform.augmented_copies == expected_copies


def test_center_pooling_is_stored_and_is_the_same_on_both_runtimes(workspace):
    model = hffsl.load(workspace.pretrained)
    assert model.network.architecture.pooling == "center"
    pixels = np.stack([model.network.preprocessing.decode(query) for query in QUERIES])
    features, on_torch = model.network.embed(pixels), TorchNetwork.from_network(model.network)
    np.testing.assert_allclose(on_torch.embed(pixels), features, atol=1e-4)
    assert json.loads(model.format_manifest())["format_version"] == 2
    assert hffsl.load(workspace.candidate).network.architecture.pooling == "center"


def test_unfaithful_quantization_falls_back_to_float(workspace, monkeypatch):
    shutil.rmtree(workspace.cache / "networks")
    workspace.network_selection.unlink()
    monkeypatch.setattr(quantization, "MAX_WEIGHT", 0.4)  # Every weight is rounded to zero.
    monkeypatch.setattr(quantization, "FIRST_QUANTIZED_LAYER", 0)
    assert not run_imprint(workspace, **{"imprint.network": "accurate"})["is_quantized"]
    assert not hffsl.load(workspace.imprinted).network.graph.is_quantized


@pytest.mark.parametrize("overrides", [{"imprint.network": "float"}, {"finetune.tune": "network"}])
def test_pretrained_network_is_kept_if_requested_or_trained(overrides, workspace):
    assert run_imprint(workspace, **overrides)["network"] == "pretrained"
    files = (x / "network.safetensors" for x in (workspace.imprinted, workspace.pretrained))
    assert next(files).samefile(next(files))


def test_layer_with_outlier_token_stays_in_float():
    architecture = Architecture("timm/test_vit", 8, None, [{"depth": 3}])
    network = TorchNetwork(architecture, Preprocessing(64, color=True, fit="stretch"))
    gains = torch.tensor([1e4] + [1] * 16)[:, None]
    network.backbone.blocks[2].mlp.act.register_forward_hook(lambda _, __, output: gains * output)
    tensors = quantization.quantize_network(network).get_tensors()
    dtypes = [tensors[f"backbone.blocks.{index}.mlp.fc2.weight"].dtype for index in range(3)]
    assert dtypes == [np.float32, np.int8, np.float32]


def test_backbone_without_linear_layers_is_not_quantized():
    network = TorchNetwork(Architecture("compact", 8, None), Preprocessing(32, False, "pad"))
    with pytest.raises(hffsl.HffslError, match="no layer to quantize"):
        quantization.quantize_network(network)


def test_auto_keeps_float_network_on_cuda(workspace, monkeypatch):
    monkeypatch.setattr(network_selection, "select_device", lambda _: torch.device("cuda"))
    selection = run_imprint(workspace)
    assert (selection["network"], selection["is_quantized"]) == ("accurate", False)

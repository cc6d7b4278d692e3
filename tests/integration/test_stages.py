"""The stages from `validate` to `evaluate`, on small data."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hffsl
from hffsl.export.onnx import write_onnx_graph
from hffsl.pipeline.artifacts import open_dataset
from hffsl.pipeline.locks import acquire_stage_lock
from hffsl.pipeline.spec import STAGES
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.utils.hashing import hash_directory
from hffsl.utils.progress import create_progress_bar
from tests.support.commands import invoke_cli
from tests.support.images import make_drawing, write_class
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import list_stages_through, read_metrics, read_samples, run_stages


def compute_class_mean(model, files):
    mean = model.embed(files).mean(axis=0)
    return mean / np.linalg.norm(mean)


def compute_hubness_scales(weights):
    """The expected weight norms for `imprint.hubs: 0.5`."""
    directions = torch.nn.functional.normalize(weights)
    neighbor_cosines = (directions @ directions.T).topk(11).values[:, 1:].mean(dim=1)
    scales = (0.5 * (neighbor_cosines.mean() - neighbor_cosines)).exp()
    assert scales.std() > 0.005
    return scales


def get_class_weight(model, label):
    return model.head.weights[model.classes.index(label)]


def list_support_files(workspace, label):
    samples = read_samples(workspace)
    support = samples[(samples["label"] == label) & ~samples["query"]]
    return [workspace.root / file for file in support["file"]]


def test_evaluate_metrics_match_predictions_from_files(workspace):
    run_stages(
        workspace,
        image={"size": 48},  # No resizing, which would round a rotated file differently.
        split={"rotations": True, "shots": 1},
        pretrain={"epochs": 1, "class_poses": "mirror", "embedding_dim": 2, "width": 4},
        imprint={"views": "all"},
    )
    model, metrics = hffsl.load(workspace.finetuned), read_metrics(workspace)
    queries = read_samples(workspace).query("role == 'novel' and query")
    images = [
        Image.open(workspace.root / file).rotate(90 * rotation_count)
        for file, rotation_count in zip(queries["file"], queries["turns"], strict=True)
    ]
    rankings = [[label for label, _ in p.top] for p in model.predict(images, top=1000)]
    joint_labels = [ranking[0] for ranking in rankings]
    novel_labels = [
        next(label for label in ranking if label.startswith("novel")) for ranking in rankings
    ]

    assert metrics["classes"] == {"base": 96, "novel": 48, "val": 12}
    assert metrics["queries"] == len(queries) == 48 * 7
    assert len(model.classes) == 96 + 48
    for key, labels in (("novel_top1", novel_labels), ("joint_novel_top1", joint_labels)):
        accuracy = 100 * (queries["label"] == labels).mean()
        assert metrics["finetuned"][key] == pytest.approx(accuracy, abs=0.31)
        assert 20 < accuracy < 100


def test_finetuned_model_is_independent_of_query_and_val_images(workspace):
    run_stages(workspace, list_stages_through("finetune"))
    expected = hash_directory(workspace.finetuned)
    held_out_digests = read_samples(workspace).query("query or role == 'val'")["digest"]
    for file in (workspace.split, workspace.base_support):
        table = pd.read_parquet(file)
        table[~table["digest"].isin(held_out_digests)].to_parquet(file)
    run_stages(workspace, ["pretrain", "imprint", "finetune"])
    assert hash_directory(workspace.finetuned) == expected


def test_paper_settings_keep_learned_base_weights_and_imprint_class_means(workspace):
    run_stages_without_plots(
        workspace, imprint={"base_weights": "learned"}, finetune={"reimprint": False, "replay": 0}
    )
    pretrained, imprinted, finetuned = map(
        hffsl.load, (workspace.pretrained, workspace.imprinted, workspace.finetuned)
    )
    files = list_support_files(workspace, "novel-03")
    assert np.array_equal(imprinted.head.weights[:24], pretrained.head.weights)
    assert get_class_weight(imprinted, "novel-03") == pytest.approx(
        compute_class_mean(imprinted, files), abs=1e-3
    )
    assert get_class_weight(finetuned, "novel-03") != pytest.approx(
        compute_class_mean(finetuned, files), abs=1e-3
    )
    assert not np.allclose(finetuned.embed(files), imprinted.embed(files))


def test_finetune_of_weights_leaves_network_unchanged(workspace):
    run_stages_without_plots(workspace, imprint={"views": "mirror"}, finetune={"tune": "weights"})
    imprinted, finetuned = hffsl.load(workspace.imprinted), hffsl.load(workspace.finetuned)
    image = make_drawing("x", 0)
    assert (finetuned.embed(image) == imprinted.embed(image)).all()
    assert not np.allclose(finetuned.head.weights, imprinted.head.weights)


def test_evaluate_selects_imprinted_model_if_finetuning_degrades_it(workspace):
    finetune = {"tune": "weights", "optimizer": "adamw", "head_lr": 5}
    run_stages_without_plots(workspace, finetune=finetune)
    assert read_metrics(workspace)["candidate"] == "imprinted"
    assert np.array_equal(
        hffsl.load(workspace.candidate).head.weights, hffsl.load(workspace.imprinted).head.weights
    )


def test_evaluate_with_all_shots_refits_candidate_on_held_out_images(workspace):
    run_stages_without_plots(workspace, split={"shots": "all"}, finetune={"epochs": 0})
    candidate, imprinted = hffsl.load(workspace.candidate), hffsl.load(workspace.imprinted)
    expected = compute_class_mean(candidate, sorted((workspace.data / "novel/novel-03").iterdir()))
    assert get_class_weight(candidate, "novel-03") == pytest.approx(expected, abs=1e-3)
    assert get_class_weight(imprinted, "novel-03") != pytest.approx(expected, abs=1e-3)


def test_add_classes_matches_weight_from_imprint_stage(workspace):
    run_stages(
        workspace,
        list_stages_through("imprint"),
        imprint={"views": "mirror", "whiten": True, "balance": True},
    )
    model = hffsl.load(workspace.imprinted)
    expected = get_class_weight(model, "novel-03")
    model.remove_classes(["novel-03"])
    model.add_classes({"novel-03": list_support_files(workspace, "novel-03")})
    assert get_class_weight(model, "novel-03") == pytest.approx(expected, abs=1e-4)


def test_candidate_rejects_unknown_classes_and_evaluate_reports_open_set_metrics(workspace):
    run_stages_without_plots(workspace)
    model, metrics = hffsl.load(workspace.candidate), read_metrics(workspace)
    known_predictions = model.predict(make_drawing(label, 99) for label in model.classes)
    unknown_predictions = model.predict(make_drawing(f"unknown {index}", 0) for index in range(40))
    assert np.mean([prediction.known for prediction in known_predictions]) > 0.8
    assert np.mean([prediction.known for prediction in unknown_predictions]) < 0.3
    assert metrics["finetuned"]["unknown_auroc"] > 90
    assert 0 < metrics["finetuned"]["calibration_error"] < 10


def test_stages_decode_and_embed_only_images_of_added_class(workspace):
    run_stages(workspace, list_stages_through("imprint"))
    class_names = hffsl.load(workspace.imprinted).classes
    base_support = workspace.base_support.read_bytes()
    write_class(workspace.data, "added class")
    messages = run_stages(workspace, ["validate", "split", "imprint"])
    assert ", 8 newly decoded" in messages["validate"]
    assert ", 5 images newly embedded" in messages["imprint"]
    assert workspace.base_support.read_bytes() == base_support
    assert hffsl.load(workspace.imprinted).classes == [*class_names, "added class"]


def test_embedding_caches_of_same_network_reuse_stored_rows(workspace):
    run_stages(workspace, list_stages_through("imprint"))
    model, split = hffsl.load(workspace.imprinted), pd.read_parquet(workspace.split)
    first, second = (EmbeddingCache(open_dataset(workspace), model.network) for _ in range(2))
    assert torch.equal(first.embed(split, model.transform), second.embed(split, model.transform))
    assert first.computed_digests
    assert not second.computed_digests


def test_pretrain_gives_same_model_after_cache_is_deleted(workspace):
    run_stages(workspace, list_stages_through("pretrain"))
    expected = hash_directory(workspace.pretrained)
    shutil.rmtree(workspace.cache)
    run_stages(workspace, ["pretrain"])
    assert hash_directory(workspace.pretrained) == expected


def test_pretrain_chooses_best_epoch_only_with_val_classes(workspace):
    messages = run_stages(
        workspace, list_stages_through("pretrain"), pretrain={"choose_epoch": True}
    )
    # Reversed, because the last epoch wins a tie.
    curve = pd.read_csv(workspace.pretrain_curve).dropna().iloc[::-1]
    assert len(curve) == 8
    assert f"kept step {curve['step'][curve['val_top1'].idxmax()]}," in messages["pretrain"]

    shutil.rmtree(workspace.data / "val")
    messages = run_stages(
        workspace, list_stages_through("pretrain"), pretrain={"choose_epoch": True}
    )
    assert messages["pretrain"].endswith("no val queries to choose an epoch by")


@pytest.mark.parametrize(("missing_role", "remaining_role"), [("base", "novel"), ("novel", "base")])
def test_stages_run_with_one_role(missing_role, remaining_role, workspace):
    shutil.rmtree(workspace.data / missing_role)
    run_stages(workspace)
    metrics = read_metrics(workspace)["finetuned"]
    assert metrics[f"joint_{missing_role}_top1"] is None
    assert metrics[f"joint_{remaining_role}_top1"] > 50


def test_stages_run_with_two_classes_of_one_image(workspace):
    shutil.rmtree(workspace.data)
    for label in ("$a_{", "猫"):
        write_class(workspace.data, label, image_count=1)
    run_stages(workspace)
    metrics = read_metrics(workspace)
    assert metrics["queries"] == 0
    # With no queries and no base classes, the imprinted model's network is untrained.
    assert metrics["candidate"] == "finetuned"
    assert hffsl.load(workspace.candidate).predict(make_drawing("猫", 0))[0].label == "猫"


def test_finetune_is_limited_to_touch_up_steps_if_most_classes_are_base(workspace):
    sections = {"pretrain": {"epochs": 0}, "finetune": {"max_steps": 3, "touch_up_steps": 2}}
    assert run_stages(workspace, list_stages_through("finetune"), **sections)[
        "finetune"
    ].startswith("2 steps")
    shutil.rmtree(workspace.data / "base")
    sections["finetune"]["epochs"] = 9
    assert run_stages(workspace, list_stages_through("finetune"), **sections)[
        "finetune"
    ].startswith("3 steps")


def test_touch_up_lr_factor_multiplies_both_learning_rates(workspace):
    weights, stages = [], list_stages_through("finetune")
    for factor in (1, 0.25):
        rates = {"lr": 0.02 / factor, "head_lr": 0.003 / factor, "touch_up_lr_factor": factor}
        run_stages(workspace, stages, pretrain={"epochs": 0}, finetune={"max_steps": 3, **rates})
        weights.append(hffsl.load(workspace.finetuned).head.weights.tolist())
    assert weights[0] == weights[1]


@pytest.mark.parametrize("shots", [1, 4])
def test_finetune_with_restrain_interpolates_weights_by_shot_count(shots, workspace):
    def load_first_layer(model_directory):
        return torch.from_numpy(
            hffsl.load(model_directory).network.get_tensors()["backbone.0.weight"]
        )

    run_stages(
        workspace, list_stages_through("finetune"), split={"shots": shots}, pretrain={"epochs": 1}
    )
    initial, uninterpolated = map(load_first_layer, (workspace.imprinted, workspace.finetuned))
    run_stages(workspace, ["finetune"], split={"shots": shots}, finetune={"restrain": True})
    assert not torch.allclose(uninterpolated, initial, atol=1e-4)
    update = load_first_layer(workspace.finetuned) - initial
    assert torch.allclose(update, (1 - 1 / shots) * (uninterpolated - initial), atol=1e-6)


def test_hubness_correction_scales_weight_norms_and_refit_does_not_reapply_it(workspace):
    run_stages_without_plots(
        workspace, split={"shots": "all"}, imprint={"hubs": 0.5}, finetune={"epochs": 0}
    )
    weights = torch.from_numpy(hffsl.load(workspace.imprinted).head.weights)
    expected_norms = compute_hubness_scales(weights)
    assert torch.allclose(weights.norm(dim=1), expected_norms, atol=1e-4)
    candidate_norms = torch.from_numpy(hffsl.load(workspace.candidate).head.weights).norm(dim=1)
    assert torch.allclose(candidate_norms, expected_norms, atol=0.01)


@pytest.mark.parametrize("finetune", [{"tune": "weights"}, {"reimprint": False}])
def test_tuned_class_weights_keep_hubness_correction(finetune, workspace):
    run_stages(workspace, list_stages_through("finetune"), imprint={"hubs": 0.5}, finetune=finetune)
    weights = torch.from_numpy(hffsl.load(workspace.finetuned).head.weights)
    assert torch.allclose(weights.norm(dim=1), compute_hubness_scales(weights), atol=1e-4)


def test_ink_and_pad_separates_classes_that_differ_only_in_position(workspace, tmp_path):
    foreground = make_drawing("a", 0).resize((192, 192))

    def paste_on_canvas(x, y):
        canvas = Image.new("L", (400, 400), 255)
        canvas.paste(foreground, (x, y))
        return canvas

    offsets = {"left": (0, 100), "right": (200, 100), "top": (100, 0), "bottom": (100, 200)}
    for label, (x, y) in offsets.items():
        class_directory = workspace.data / "novel" / label
        class_directory.mkdir()
        for index in range(8):
            paste_on_canvas(x + index, y + index).save(class_directory / f"{index}.png")
    queries = [paste_on_canvas(x + 5, y + 2) for x, y in offsets.values()]

    run_stages(workspace, image={"fit": "ink+pad"})
    model = hffsl.load(workspace.candidate)
    write_onnx_graph(model, tmp_path / "model.onnx")
    for predictor in (model, hffsl.load_onnx(tmp_path / "model.onnx")):
        assert [prediction.label for prediction in predictor.predict(queries)] == [*offsets]
    assert {Image.open(file).mode for file in workspace.samples.iterdir()} == {"L"}


@pytest.mark.parametrize("process_count", [1, 2])
def test_gpu_stages_raise_if_cuda_is_requested_but_unavailable(
    process_count, workspace, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run_stages(workspace, list_stages_through("finetune"), pretrain={"epochs": 1})
    for stage in (name for name, spec in STAGES.items() if spec.uses_gpu):
        with pytest.raises(hffsl.HffslError, match=r"workers\.device is cuda, but .* finds no"):
            run_stages(workspace, [stage], workers={"device": "CUDA", "processes": process_count})


def test_status_shows_progress_of_running_stage(workspace, monkeypatch):
    monkeypatch.setattr("hffsl.utils.progress.REPORT_SECONDS", 0)
    with acquire_stage_lock(workspace, "imprint"), create_progress_bar("embed", 40, "views") as bar:
        bar.update(10)
        output = invoke_cli(workspace.root, "status").stdout
    assert re.search(r"Running +imprint: embed 25% \(10 of 40 views\), \d+:\d\d left", output)

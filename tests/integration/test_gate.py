"""The promotion gate on changes to data/, through the stages and a real MLflow store."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import hffsl
from hffsl.pipeline.spec import STAGES
from hffsl.tracking.registry import open_registry
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli
from tests.support.images import make_drawing, write_class
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import (
    FROZEN_PARAMS,
    copy_workspace,
    create_stage_workspace,
    get_registry_state,
    read_metrics,
)

LABELS = [f"class-{index:02}" for index in range(29)]


def create_catalog(directory, empty_store, labels=LABELS, image_count=5):
    workspace = create_stage_workspace(directory)
    shutil.copy(empty_store, directory)
    shutil.rmtree(workspace.data)
    for label in labels:
        write_class(workspace.data, label, image_count)
    return workspace


def run_pipeline(workspace):
    """Return the message of the promote stage."""
    return run_stages_without_plots(workspace, STAGES, **FROZEN_PARAMS)["promote"]


@pytest.fixture
def workspace(build_once, empty_store, tmp_path, monkeypatch):
    """Version 1, with 29 classes of 5 images on a frozen network, is the champion."""
    template = build_once("catalog", lambda path: run_pipeline(create_catalog(path, empty_store)))
    workspace = copy_workspace(Workspace(template), tmp_path / "catalog")
    monkeypatch.chdir(workspace.root)
    return workspace


def shift_names(data, labels):
    """Give each class in `labels` the images of the next one."""
    for label, source in zip(["moving", *labels], [*labels, "moving"], strict=True):
        (data / source).rename(data / label)


def convert_to_jpeg(directory):
    for file in directory.glob("*.png"):
        Image.open(file).save(file.with_suffix(".jpg"))
        file.unlink()


def add_shuffled_classes(data, count):
    labels = [f"shuffled-{index}" for index in range(count)]
    images = [make_drawing(label, index) for label in labels for index in range(5)]
    random.Random(0).shuffle(images)  # noqa: S311
    for index, image in enumerate(images):
        (data / labels[index // 5]).mkdir(exist_ok=True)
        image.save(data / labels[index // 5] / f"{index}.png")


def swap_two_pairs(data):
    shift_names(data, LABELS[:2])
    shift_names(data, LABELS[2:4])


def shift_names_of_jpeg_classes(data):
    for label in LABELS:
        convert_to_jpeg(data / label)
    shift_names(data, LABELS)


def replace_each_class_by_one_image(data):
    for label in LABELS:
        shutil.rmtree(data / label)
        write_class(data, f"other {label}", image_count=1)
        (data / f"other {label}").rename(data / label)


def replace_three_classes_by_noise(data):
    generator = np.random.default_rng(0)
    for file in (file for label in LABELS[:3] for file in (data / label).iterdir()):
        Image.fromarray(generator.integers(256, size=(48, 48), dtype=np.uint8)).save(file)


def remove_half_of_classes(data):
    for label in LABELS[:14]:
        shutil.rmtree(data / label)


def add_shuffled_and_correct_classes(data):
    add_shuffled_classes(data, 25)
    for index in range(30):
        write_class(data, f"correct-{index}", image_count=5)


def add_four_shuffled_classes(data):
    add_shuffled_classes(data, 4)


def add_images_to_wrong_classes(data):
    for label, source in zip(LABELS[:4], LABELS[4:8], strict=True):
        for index in range(100, 105):
            make_drawing(source, index).save(data / label / f"{index}.png")


def add_jpeg_copies(data):
    for label in LABELS[:3]:
        convert_to_jpeg(shutil.copytree(data / label, data / f"{label} - Copy"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (swap_two_pairs, "images of 4 classes ['class-00' looks like 'class-01' (cosine 1.00),"),
        (shift_names_of_jpeg_classes, "does not recognize the images of 29 classes"),
        (replace_each_class_by_one_image, "does not recognize the images of 2"),
        (replace_three_classes_by_noise, "does not recognize the images of 3 classes"),
        (remove_half_of_classes, "14 of the champion's 29 classes removed ['class-00',"),
        (add_shuffled_and_correct_classes, "classes do not resemble their class ['shuffled-"),
        (add_four_shuffled_classes, "classes do not resemble their class ['shuffled-"),
        (add_images_to_wrong_classes, "do not resemble their class ['class-0"),
        (add_jpeg_copies, "'class-00 - Copy' shares 5 of 5 images with 'class-00'"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_gate_blocks_harmful_change_and_names_classes(change, expected, workspace):
    change(workspace.data)
    message = run_pipeline(workspace)
    assert message.startswith("blocked")
    assert expected in message
    assert message.endswith("run `hffsl promote 2`)")
    assert get_registry_state(workspace)[2] == {"champion": 1, "challenger": 2}


def test_gate_blocks_each_of_three_swaps_and_accepts_the_repair(workspace):
    pairs = [LABELS[index : index + 2] for index in (0, 2, 4)]
    for pair in pairs:
        shift_names(workspace.data, pair)
        assert run_pipeline(workspace).startswith("blocked")
    for pair in pairs:
        shift_names(workspace.data, pair)
    write_class(workspace.data, "added", image_count=5)
    assert run_pipeline(workspace).startswith("promoted")


def test_gate_stores_evidence_and_accepts_manually_promoted_change(workspace, tmp_path):
    remove_half_of_classes(workspace.data)
    message = run_pipeline(workspace)
    with open_registry(workspace) as registry:
        version = registry.find_by_alias("challenger")
        registry.client.download_artifacts(version.run_id, "reports/gate.json", tmp_path)
    assert version.tags["reason"] in message
    checks = json.loads((tmp_path / "reports/gate.json").read_bytes())["checks"]
    assert [list(check["evidence"]) for check in checks if not check["passed"]] == [LABELS[:14]]

    assert "hffsl promote" not in invoke_cli(workspace.root, "promote", 2).stdout
    write_class(workspace.data, "added", image_count=5)
    assert run_pipeline(workspace).startswith("promoted")


def test_gate_passes_ordinary_changes_and_status_lists_them(workspace):
    data = workspace.data
    make_drawing(LABELS[0], 99).save(data / LABELS[1] / "mislabeled.png")
    assert run_pipeline(workspace).startswith("promoted")

    (data / LABELS[1] / "mislabeled.png").rename(data / LABELS[0] / "corrected.png")
    (data / LABELS[2]).rename(data / "renamed")
    shutil.rmtree(data / LABELS[3])
    write_class(data, LABELS[4], image_count=12)
    convert_to_jpeg(data / LABELS[5])
    for label in LABELS[6:9]:
        convert_to_jpeg((data / label).rename(data / f"renamed {label}"))
    write_class(data, "single", image_count=1)
    (data / "similar").mkdir()
    for index in range(5):  # It differs from an existing class by one stroke.
        image = make_drawing(LABELS[9], 100 + index)
        image.paste(0, (4, 4 + index % 2, 22, 7 + index % 2))
        image.save(data / "similar" / f"{index}.png")
    status = invoke_cli(workspace.root, "status").stdout
    assert "class-04 (7 images added, 0 removed)" in status
    assert "1 renamed class: renamed (from class-02)" in status
    assert "4 deleted classes: class-03," in status
    assert "5 new classes: renamed class-06," in status

    assert run_pipeline(workspace).startswith("promoted")
    assert "no changes" in invoke_cli(workspace.root, "status").stdout


def test_headline_accuracy_is_cross_validated_on_all_images(workspace):
    validation = read_metrics(workspace)["cross_validation"]
    assert validation["images"] == 5 * len(LABELS)
    status = invoke_cli(workspace.root, "status").stdout
    assert f"cross-validated top-1 {validation['top1']:.2f}% (95% interval" in status
    assert f", {validation['images']} images)" in status


@pytest.mark.parametrize("image_count", [1, 5])
def test_gate_blocks_first_model_of_blank_images(image_count, empty_store, tmp_path, monkeypatch):
    workspace = create_catalog(tmp_path, empty_store, LABELS[:4], image_count)
    monkeypatch.chdir(tmp_path)
    blank = Image.new("L", (48, 48), 255)
    blank.putpixel((0, 0), 0)  # The validate stage would reject a constant image.
    for file in workspace.data.rglob("*.png"):
        (metadata := PngImagePlugin.PngInfo()).add_text("name", str(file))
        blank.save(file, pnginfo=metadata)
    assert "4 of 4 classes look identical" in run_pipeline(workspace)
    assert "version 1, blocked" in invoke_cli(workspace.root, "status").stdout
    with pytest.raises(hffsl.HffslError, match="no champion yet: version 1 is blocked"):
        hffsl.load()

    for label in LABELS[:4]:
        write_class(workspace.data, label, image_count)
    assert run_pipeline(workspace).startswith("promoted")
    assert get_registry_state(workspace)[2] == {"champion": 2}


def test_gate_blocks_replacement_of_both_of_two_classes(empty_store, tmp_path):
    workspace = create_catalog(tmp_path, empty_store, LABELS[:2])
    assert run_pipeline(workspace).startswith("promoted")
    shutil.rmtree(workspace.data)
    for label in LABELS[2:4]:
        write_class(workspace.data, label, image_count=5)
    assert "2 of the champion's 2 classes removed" in run_pipeline(workspace)


def test_gate_blocks_first_model_of_shuffled_labels(empty_store, tmp_path):
    workspace = create_catalog(tmp_path, empty_store, labels=[])
    workspace.data.mkdir()
    add_shuffled_classes(workspace.data, 25)
    message = run_pipeline(workspace)
    assert message.startswith("blocked")
    assert "against 4.00% by chance" in message

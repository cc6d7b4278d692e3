"""A dataset with train/, valid/ and test/ directories, through the stages."""

import shutil

import pandas as pd
import pytest

import hffsl
from hffsl.pipeline.spec import STAGES
from hffsl.utils.hashing import hash_directory
from tests.support.commands import invoke_cli
from tests.support.datasets import read_rejections
from tests.support.images import make_drawing
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import FROZEN_PARAMS, read_metrics

LABELS = list("abcdef")
SPLITS = {"Train": range(5), "valid": range(5, 7), "TEST": range(7, 11)}


@pytest.fixture
def workspace(workspace, empty_store):
    shutil.copy(empty_store, workspace.root)
    shutil.rmtree(workspace.data)
    for split, indices in SPLITS.items():
        for label in LABELS:
            (directory := workspace.data / split / label).mkdir(parents=True)
            for index in indices:
                make_drawing(label, index).save(directory / f"{index}.png")
    return workspace


def test_test_images_are_reported_and_do_not_affect_the_model(workspace):
    (workspace.data / "TEST/a/7.png").rename(workspace.data / "TEST/b/mislabeled.png")
    shutil.copy(workspace.data / "Train/a/0.png", workspace.data / "TEST/a/copy.png")
    messages = run_stages_without_plots(workspace, STAGES, **FROZEN_PARAMS)
    assert "30 train, 12 valid, 25 test images" in messages["validate"]
    assert [file for file, _ in read_rejections(workspace)] == ["data/TEST/a/copy.png"]

    model = hffsl.load(workspace.candidate)
    files = [file for file in workspace.data.glob("TEST/*/*") if file.stem != "copy"]
    hits = [
        x.label == file.parent.name for x, file in zip(model.predict(files), files, strict=True)
    ]
    top1 = round(100 * sum(hits) / 24, 2)
    assert (model.classes, read_metrics(workspace)["test"]["top1"]) == (LABELS, top1)
    assert top1 < 100
    assert f"test top-1 {top1:.2f}% (95% interval" in messages["evaluate"]
    status = invoke_cli(workspace.root, "status").stdout
    assert f"top-1 {top1:.2f}% (95% interval" in status
    assert "no changes" in status

    digest = hash_directory(workspace.candidate)
    shutil.rmtree(workspace.data / "TEST")
    run_stages_without_plots(workspace, **FROZEN_PARAMS)
    assert hash_directory(workspace.candidate) == digest


def test_role_rules_and_rotations_leave_test_images_out(workspace):
    split = {"roles": "random", "random": {"base": 1, "novel": 1, "val": 1}, "rotations": True}
    run_stages_without_plots(workspace, split=split, pretrain={"epochs": 1})
    samples = pd.read_parquet(workspace.split)
    assert (samples["role"] == "test").sum() == 24
    assert read_metrics(workspace)["test"]["images"] == 16  # Val classes are not served.

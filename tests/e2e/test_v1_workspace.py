"""A workspace that release 0.1.0 trained keeps its versions, split and edits. Ordered scenario."""

import shutil
from contextlib import chdir

import pandas as pd
import pytest

import hffsl
from hffsl.config.io import read_yaml
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.spec import STAGES
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli, run_command
from tests.support.compatibility import EXPECTED, assert_model_matches, extract_fixture
from tests.support.workspaces import copy_workspace, get_registry_state, read_files


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return extract_fixture("images", tmp_path_factory.mktemp("v1-images"))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    root = extract_fixture("shop", tmp_path_factory.mktemp("v1"))
    with chdir(root):
        yield Workspace(root)


def assert_stored_versions_match(images):
    for version in (1, 2):
        model = hffsl.load(f"models:/shop/{version}")
        assert_model_matches(model, images, EXPECTED[f"version_{version}"]["stored"])


def test_stored_versions_keep_their_predictions(shop, images):
    assert "shop version 2" in invoke_cli(shop.root, "status").stdout
    assert_model_matches(hffsl.load(), images, EXPECTED["version_2"]["stored"])
    assert_stored_versions_match(images)


def test_gate_blocks_swapped_classes_against_stored_champion(shop, tmp_path):
    copy = copy_workspace(shop, tmp_path / "copy")
    first, second = sorted((copy.data / "novel").iterdir())[:2]
    first.rename(tmp_path / "moving")
    second.rename(first)
    (tmp_path / "moving").rename(second)
    assert "2 changed classes" in invoke_cli(copy.root, "status").stdout
    with chdir(copy.root):
        messages = [run_stage(name, copy).message for name in STAGES]
    assert f"{first.name!r} looks like {second.name!r}" in messages[-1]
    assert "2 changed classes" in invoke_cli(copy.root, "status").stdout
    assert get_registry_state(copy)[2] == {"champion": 2, "challenger": 3}


def test_dvc_repro_adds_class_and_keeps_split_data_and_params_comment(shop, images):
    stored_split = pd.read_parquet(shop.split)
    shutil.copytree(images / "added", shop.data / "novel/added")
    data = read_files(shop.data)
    run_command(shop.root, "dvc", "repro")

    assert get_registry_state(shop) == (3, 3, {"champion": 3})
    champion = hffsl.load()
    assert champion.classes == EXPECTED["version_2"]["extended"]["classes"]
    assert champion.predict(images / "queries/added.png")[0].label == "added"
    split = pd.read_parquet(shop.split).query("label != 'added'").reset_index(drop=True)
    pd.testing.assert_frame_equal(split, stored_split)
    assert read_files(shop.data) == data
    assert "# Edited by the user" in shop.params_file.read_text()
    assert_stored_versions_match(images)


def test_dvc_repro_has_migrated_workspace_to_format_3(shop):
    assert read_yaml(shop.pipeline_file)["stages"]["preflight"]["meta"]["workspace_format"] == 3


@pytest.mark.parametrize("version", [2, 1])
def test_rollback_restores_stored_version(version, shop, images):
    assert f"version {version} is the champion" in invoke_cli(shop.root, "rollback").stdout
    assert_model_matches(hffsl.load(), images, EXPECTED[f"version_{version}"]["stored"])

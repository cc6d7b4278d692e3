"""Saving a model is atomic: under kills, and for concurrent readers and writers."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import pytest

import hffsl
from hffsl.inference import classifier
from hffsl.models import network_files
from hffsl.models.calibration import Calibration
from tests.support.file_operations import capture_crash_snapshots, intercept_file_operations
from tests.support.models import make_classifier
from tests.support.workspaces import read_files

OLD, NEW = 1, 2


def make_version(number):
    """Return a model with `number` in each of its three files."""
    model = make_classifier()
    model.network.mean.fill_(number)
    model.head.weights.fill(number)
    return replace(model, calibration=Calibration(scale=number))


def load_version(directory):
    model = hffsl.load(directory)
    numbers = {model.calibration.scale, model.head.weights[0, 0].item(), model.network.mean.item()}
    assert len(numbers) == 1, f"{directory} mixes the versions {numbers}"
    return numbers.pop()


@pytest.fixture
def directory(tmp_path):
    make_version(OLD).save(tmp_path / "model")
    (tmp_path / "model/model.part").write_text("user's file")
    return tmp_path / "model"


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_killed_save_leaves_old_or_new_model(has_hard_links, directory, tmp_path, monkeypatch):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EPERM, "no hard links")))
    model, old_files = make_version(NEW), read_files(directory)
    states = capture_crash_snapshots(directory, lambda: model.save(directory), tmp_path / "states")
    versions = [load_version(state) for state in states]
    assert (versions, set(versions)) == (sorted(versions), {OLD, NEW})

    new_files = read_files(directory)
    assert new_files.keys() == old_files.keys()
    for state in states:
        # A pyfunc of release 0.1.0 reads the top-level files only, and fails without model.json.
        top_level_files = {name: read_files(state).get(name) for name in old_files}
        assert top_level_files in (old_files, new_files) or not top_level_files["model.json"]
        model.save(state)
        assert read_files(state) == new_files
        assert len(list(state.iterdir())) == len(new_files)


def test_save_killed_during_recovery_leaves_complete_model(directory, tmp_path):
    model, next_model = make_version(NEW), make_version(3)
    states = capture_crash_snapshots(directory, lambda: model.save(directory), tmp_path / "first")
    state = next(state for state in states if load_version(state) == NEW)
    states = capture_crash_snapshots(state, lambda: next_model.save(state), tmp_path / "second")
    assert {load_version(state) for state in states} == {NEW, 3}


@pytest.mark.parametrize("file_name", ["classes.safetensors", "network.safetensors"])
def test_load_that_overlaps_save_returns_one_version(file_name, directory, monkeypatch):
    unsaved_models, load_file = [make_version(NEW)], classifier.load_file

    def save_and_load_file(path):
        if path.name == file_name and unsaved_models:
            unsaved_models.pop().save(directory)
        return load_file(path)

    for module in (classifier, network_files):
        monkeypatch.setattr(module, "load_file", save_and_load_file)
    assert load_version(directory) == NEW


def test_load_succeeds_if_interrupted_save_is_completed_at_any_point(directory, tmp_path):
    model, next_model = make_version(NEW), make_version(3)
    states = capture_crash_snapshots(directory, lambda: model.save(directory), tmp_path / "states")
    state = next(state for state in states if load_version(state) == NEW)
    versions = set()
    for save_index in range(6):
        copy, indices = shutil.copytree(state, tmp_path / str(save_index)), count()

        def save_at_index(copy=copy, indices=indices, save_index=save_index):
            if next(indices) == save_index:
                next_model.save(copy)

        with intercept_file_operations(save_at_index):
            versions.add(load_version(copy))
    assert versions == {NEW, 3}


def test_concurrent_saves_and_loads_see_complete_models(directory):
    models = [make_version(OLD), make_version(NEW)]

    def save_and_load(index):
        models[index % 2].save(directory)
        return load_version(directory)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(24))) <= {OLD, NEW}

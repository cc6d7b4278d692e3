"""`hffsl.fit`: its agreement with the pipeline, its sources, its messages and its side effects."""

import re
import shutil
import tempfile
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import hffsl
from hffsl.api import MAX_WARNING_COUNT
from tests.support.images import make_drawing, write_class
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import SMALL_PARAMS, read_files, read_metrics

pytestmark = pytest.mark.filterwarnings("error:.*(has no effect|is not used):UserWarning")

CLASS_NAMES = ["007", "a, b", "café", "猫"]
IMAGE_COUNT = 8
OVERRIDES = {"pretrain.width": 4, "pretrain.embedding_dim": 16, "finetune.epochs": 5}


def fit_small_model(source, **overrides):
    return hffsl.fit(source, "glyphs", OVERRIDES | overrides)


def serialize_model(model, directory):
    model.save(directory)
    return read_model_files(directory)


def read_model_files(directory):
    """The names of the images depend on their source."""
    files = read_files(directory)
    del files["support_files.json"]
    return files


def list_files_by_class(directory):
    return {name: sorted((directory / name).iterdir()) for name in CLASS_NAMES}


def write_classes(directory):
    for name in CLASS_NAMES:
        write_class(directory, name, IMAGE_COUNT)
    return directory


@pytest.fixture
def source(tmp_path):
    return write_classes(tmp_path / "images")


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory):
    """The files of the model from a plain directory of classes."""
    directory = tmp_path_factory.mktemp("fit")
    model = fit_small_model(write_classes(directory / "images"))
    assert model.classes == CLASS_NAMES
    return serialize_model(model, directory / "model")


@pytest.mark.parametrize(
    "sections",
    [
        pytest.param({"pretrain": {"choose_epoch": True}}, id="tuned network"),
        pytest.param(
            {
                "split": {"shots": "all"},
                "imprint": {"views": "mirror", "whiten": True, "balance": True},
                "finetune": {"tune": "weights"},
            },
            id="all shots, whitening, tuned weights",
        ),
        pytest.param(
            {"pretrain": {"method": "pmn", "head_lr": 0.003, "embedding_dim": 8}}, id="baseline"
        ),
    ],
)
def test_fit_is_byte_identical_to_pipeline_candidate(sections, workspace, tmp_path):
    sections = sections | {"pretrain": {"epochs": 2} | sections.get("pretrain", {})}
    run_stages_without_plots(workspace, **sections)
    overrides = {key: SMALL_PARAMS.get(key, {}) | sections.get(key, {}) for key in SMALL_PARAMS}
    with warnings.catch_warnings(action="ignore"):  # A baseline ignores the finetune overrides.
        model = hffsl.fit(workspace.data, "glyphs", sections | overrides)
    assert serialize_model(model, tmp_path / "model") == read_model_files(workspace.candidate)
    chance_accuracy = 100 / 12
    assert read_metrics(workspace)["finetuned"]["novel_top1"] > 2 * chance_accuracy


def test_fit_depends_on_seed_setting_and_not_on_global_rng(source, expected_files, tmp_path):
    torch.manual_seed(123)
    rng_state = torch.get_rng_state()
    assert serialize_model(fit_small_model(source), tmp_path / "same") == expected_files
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert serialize_model(fit_small_model(source, seed=1), tmp_path / "other") != expected_files


def create_zip_source(directory):
    return shutil.make_archive(directory.parent / "archive", "zip", directory)


def create_tar_source(directory):
    return shutil.make_archive(directory.parent / "archive", "gztar", directory)


def create_csv_source(directory):
    lines = ["file,label"]
    for class_index, (name, files) in enumerate(list_files_by_class(directory).items()):
        for file in files:
            moved_file = file.rename(directory / f"{class_index}-{file.name}")
            lines.append(f'{moved_file.name},"{name}"')
    (directory / "labels.csv").write_text("\n".join(lines), "utf-8")
    return directory


def create_symlinked_source(directory):
    target = (directory / "007").rename(directory.parent / "target")
    (directory / "007").symlink_to(target)
    return directory


def create_bytes_source(directory):
    files_by_class = list_files_by_class(directory)
    return {name: [file.read_bytes() for file in files] for name, files in files_by_class.items()}


def create_directories_source(directory):
    return {name: str(directory / name) for name in CLASS_NAMES}


@pytest.mark.parametrize(
    "create_source",
    [
        *(str, create_zip_source, create_tar_source, create_csv_source, create_symlinked_source),
        *(list_files_by_class, create_bytes_source, create_directories_source),
    ],
)
def test_fit_gives_same_model_for_same_files_from_any_source(
    create_source, source, expected_files, tmp_path
):
    model = fit_small_model(create_source(source))
    assert serialize_model(model, tmp_path / "model") == expected_files


def test_fit_gives_same_accurate_model_for_pil_images_and_arrays(tmp_path):
    images = {name: [make_drawing(name, i) for i in range(IMAGE_COUNT)] for name in CLASS_NAMES}
    model = fit_small_model({name: iter(items) for name, items in images.items()})
    predictions = model.predict([make_drawing(name, 99) for name in CLASS_NAMES])
    assert [prediction.label for prediction in predictions] == CLASS_NAMES

    array_model = fit_small_model({name: np.stack(items) for name, items in images.items()})
    expected_files = serialize_model(model, tmp_path / "pil")
    assert serialize_model(array_model, tmp_path / "arrays") == expected_files


def test_fit_leaves_no_files_and_prints_only_to_stderr(source, tmp_path, monkeypatch, capfd):
    working_directory, temporary_directory = tmp_path / "working", tmp_path / "temporary"
    working_directory.mkdir()
    temporary_directory.mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    source_files = read_files(source)

    fit_small_model(source)
    assert list(working_directory.iterdir()) == []
    assert read_files(temporary_directory) == {}
    assert read_files(source) == source_files
    stdout, stderr = capfd.readouterr()
    assert stdout == ""
    assert re.search(r"validate: 32 images of 4 classes.*evaluate: ", stderr, flags=re.DOTALL)


def test_fit_warns_of_rejected_files_and_trains_without_them(source, expected_files, tmp_path):
    (source / "007/empty.png").touch()
    shutil.copy(source / "007/0.png", source / "猫/copy.png")
    with pytest.warns(UserWarning, match="is not used") as records:
        model = fit_small_model(source)
    assert [str(record.message) for record in records] == [
        f"{source}/007/empty.png is not used: empty file",
        f"{source}/猫/copy.png is not used: the same bytes as {source}/007/0.png",
    ]
    assert {record.filename for record in records} == {__file__}
    assert serialize_model(model, tmp_path / "model") == expected_files


def test_fit_limits_warning_count_and_prints_rejected_count(source, capsys):
    for index in range(MAX_WARNING_COUNT + 2):
        (source / f"007/empty-{index}.png").touch()
    with pytest.warns(UserWarning, match="is not used") as records:
        fit_small_model(source, validate={"max_rejected": 0.5})
    assert len(records) == MAX_WARNING_COUNT
    assert f"{MAX_WARNING_COUNT + 2} rejected" in capsys.readouterr().err


def test_fit_warns_only_of_overrides_without_effect(source):
    with pytest.warns(UserWarning, match="has no effect") as records:
        fit_small_model(source, pretrain={"lr": 0.5}, finetune={"tune": "weights", "lr": 0.5})
    assert [str(record.message) for record in records] == [
        "pretrain.lr has no effect without base classes",
        "finetune.lr has no effect with finetune.tune: weights",
    ]
    assert {record.filename for record in records} == {__file__}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing", "^missing does not exist$"),
        (".", "the dataset has no images"),
        ({}, "the dataset has no images"),
        ({"a": make_drawing("a", 0)}, "needs two or more base or novel classes"),
        ({"a": make_drawing("a", 0), "b": []}, "class 'b' has no images"),
        ({"a": make_drawing("a", 0), "b": "missing.png"}, r"missing\.png: No such file"),
        ({"a": make_drawing("a", 0), "b": b"text"}, "1 of 2 images would be rejected"),
        ({"a": np.zeros((8, 8))}, "class 'a': .*float64 array.*expected uint8"),
        ({1: make_drawing("a", 0)}, "class name should be a nonempty string, not 1"),
    ],
)
def test_fit_raises_for_invalid_source(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hffsl.HffslError, match=message):
        fit_small_model(source)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("photo", None, "no preset 'photo'; choose from .*photos"),
        ("glyphs", {"pretrain.epoch": 1}, r"pretrain\.epoch is not a setting; did you mean epochs"),
        ("glyphs", {"seed.value": 1}, r"seed\.value is not a setting"),
        ("glyphs", {"image": {"size": 1}}, r"image\.size is 1, but .* 16"),
    ],
)
def test_fit_raises_for_invalid_settings(preset, overrides, message, source):
    with pytest.raises(hffsl.HffslError, match=message):
        hffsl.fit(source, preset, overrides)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_fit_trains_when_caller_has_disabled_gradients(
    grad_mode, source, expected_files, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    with grad_mode():
        model = fit_small_model(source)
    assert serialize_model(model, tmp_path / "model") == expected_files
    assert not torch.backends.cudnn.deterministic


def test_fit_accepts_pil_images_from_compressed_scans(tmp_path):
    files = {name: [tmp_path / f"{name}-{n}.tif" for n in range(3)] for name in CLASS_NAMES}
    for name, paths in files.items():
        for index, path in enumerate(paths):
            make_drawing(name, index).convert("1").save(path, compression="group4")
    images = {name: [Image.open(path) for path in paths] for name, paths in files.items()}
    assert fit_small_model(images).classes == CLASS_NAMES

"""Models that release 0.1.0 exported keep their predictions, through every documented interface."""

import json

import mlflow.pyfunc
import pandas as pd
import pytest

import hffsl
from tests.support.commands import invoke_cli
from tests.support.compatibility import (
    EXPECTED,
    assert_model_matches,
    assert_rows_match,
    extract_fixture,
)

# The ONNX fixture is an export of the workspace fixture's version 2.
EXPORTS = {name: EXPECTED[name] for name in ("ink_pad", "joined_whitening", "pmn", "r2d2")}
EXPORTS["onnx"] = EXPECTED["version_2"]


@pytest.fixture
def images(tmp_path):
    return extract_fixture("images", tmp_path)


@pytest.mark.parametrize("name", EXPORTS)
def test_stored_model_keeps_its_predictions(name, images, tmp_path):
    model = hffsl.load(extract_fixture(name, tmp_path))
    assert_model_matches(model, images, EXPORTS[name]["stored"])


@pytest.mark.parametrize("name", EXPORTS)
def test_stored_model_is_extended_and_saved_in_place(name, images, tmp_path):
    directory = extract_fixture(name, tmp_path)
    model = hffsl.load(directory)
    model.add_classes({"added": sorted((images / "added").iterdir())})
    model.save(directory)
    assert_model_matches(hffsl.load(directory), images, EXPORTS[name]["extended"])


@pytest.mark.parametrize("name", EXPORTS)
def test_stored_pyfunc_keeps_its_predictions(name, images, tmp_path):
    pyfunc = mlflow.pyfunc.load_model(str(extract_fixture(name, tmp_path)))
    contents = [file.read_bytes() for file in sorted((images / "queries").iterdir())]
    rows = pyfunc.predict(pd.DataFrame({"image": contents})).to_dict("records")
    assert_rows_match(rows, EXPORTS[name]["stored"])


def test_stored_onnx_graph_keeps_its_predictions(images, tmp_path):
    model = hffsl.load_onnx(extract_fixture("onnx", tmp_path) / "model.onnx")
    assert_model_matches(model, images, EXPORTS["onnx"]["stored"])


@pytest.mark.parametrize("reference", ["onnx", "onnx/model.onnx"])
def test_predict_command_reads_stored_model(reference, images, tmp_path):
    extract_fixture("onnx", tmp_path)
    arguments = ("predict", images / "queries", "--model", reference, "--format", "jsonl")
    rows = map(json.loads, invoke_cli(tmp_path, *arguments).stdout.splitlines())
    assert_rows_match(rows, EXPORTS["onnx"]["stored"])


def test_stored_export_can_be_replaced_by_new_export(images, tmp_path):
    for name in ("pmn", "onnx"):
        extract_fixture(name, tmp_path)
    invoke_cli(tmp_path, "export", "onnx", "--model", "pmn")
    assert_model_matches(hffsl.load(tmp_path / "onnx"), images, EXPORTS["pmn"]["stored"])

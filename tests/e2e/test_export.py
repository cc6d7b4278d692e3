"""An exported directory, its ONNX graph and its pyfunc, also where hffsl cannot be imported."""

import base64
import json
import shutil
import sys
from dataclasses import replace

import mlflow.pyfunc
import pandas as pd
import pytest
import torch

import hffsl
from hffsl.inference.results import to_row
from hffsl.training.whitening import fit_whitening
from tests.support.commands import invoke_cli, run_python_without
from tests.support.file_operations import capture_crash_snapshots
from tests.support.images import encode_image, make_drawing
from tests.support.models import CLASS_IMAGES, CLASS_NAMES, make_classifier
from tests.support.workspaces import read_files

LABELS = [f"class {index}" for index in range(14)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """`saved` and `exported` hold a model with views, whitening and contrast; `queries`, images."""
    directory = tmp_path_factory.mktemp("export")
    model = make_classifier(views="all")
    model.head = replace(model.head, balance=0.3)
    model.remove_classes(model.classes)
    support = {label: [make_drawing(label, index) for index in range(3)] for label in LABELS}
    embeddings = torch.cat([torch.from_numpy(model.embed(images)) for images in support.values()])
    whitening = fit_whitening(embeddings, torch.arange(len(embeddings)) // 3)
    model.transform = replace(model.transform, whitening=whitening)
    model.add_classes(support)
    model.calibration = model.calibration._replace(
        contrast=0.5, fitted_classes=len(LABELS), compactness_weight=0.35
    )
    queries = [make_drawing(label, 9) for label in (*LABELS[:5], "x", "y", "z")]
    open_set_scores = sorted(prediction.familiarity for prediction in model.predict(queries))
    model.threshold = sum(open_set_scores[3:5]) / 2
    model.save(directory / "saved")
    (directory / "queries").mkdir()
    for index, image in enumerate(queries):
        image.save(directory / "queries" / f"{index}.png")
    result = invoke_cli(directory, "export", "exported", "--model", "saved", "--onnx")
    assert result.stdout == "exported holds a model of 14 classes\n"
    return directory


@pytest.fixture
def query_files(directory):
    return sorted(map(str, (directory / "queries").iterdir()))


@pytest.fixture
def export_copy(directory, tmp_path):
    return shutil.copytree(directory / "exported", tmp_path / "copy")


def run_export(model_directory, output_directory, succeeds=True):
    arguments = ("export", output_directory, "--model", model_directory)
    return invoke_cli(model_directory.parent, *arguments, succeeds=succeeds)


def assert_rows_match(rows, model, images):
    for row, expected in zip(rows, map(to_row, model.predict(images)), strict=True):
        assert (row["label"], row["known"]) == (expected["label"], expected["known"])
        expected_scores = [entry["score"] for entry in expected["top"]]
        assert [entry["score"] for entry in row["top"]] == pytest.approx(expected_scores, abs=1e-3)


def test_onnx_script_runs_without_hffsl_or_torch(directory, query_files):
    code = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = (directory / "exported/predict_onnx.py", *query_files, "missing.png")
    process = run_python_without(("hffsl", "torch", "pandas"), code, *arguments)
    *rows, last_row = map(json.loads, process.stdout.splitlines())
    assert process.returncode == 1
    assert last_row == {"file": "missing.png", "error": "No such file or directory"}
    assert_rows_match(rows, hffsl.load(directory / "saved"), query_files)
    assert {row["known"] for row in rows} == {True, False}


def test_predict_command_runs_onnx_without_torch(directory, query_files):
    graph = directory / "exported/model.onnx"
    arguments = ("predict", directory / "queries", "--format=jsonl", "--model", graph)
    process = run_python_without(("torch",), "from hffsl.cli.app import main; main()", *arguments)
    rows = map(json.loads, process.stdout.splitlines())
    assert_rows_match(rows, hffsl.load(directory / "exported"), query_files)


def test_pyfunc_runs_without_hffsl(directory, query_files):
    code = """import mlflow.pyfunc, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
images = pandas.DataFrame({"image": [open(file, "rb").read() for file in sys.argv[2:]]})
print(model.predict(images).to_json(orient="records"))"""
    process = run_python_without(("hffsl", "timm"), code, directory / "exported", *query_files)
    assert_rows_match(json.loads(process.stdout), hffsl.load(directory / "saved"), query_files)


def test_pyfunc_has_signature_example_and_pinned_requirements(directory):
    pyfunc = mlflow.pyfunc.load_model(str(directory / "exported"))
    assert pyfunc.metadata.get_input_schema().input_names() == ["image"]
    assert pyfunc.predict(pyfunc.input_example)["label"][0] in LABELS
    requirements = (directory / "exported/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in requirements)
    assert {"torch", "pillow"} <= set(pins)
    assert "hffsl" not in pins

    images = pd.DataFrame({"image": [b"text", encode_image(CLASS_IMAGES[0])]})
    rows = pyfunc.predict(images, params={"top": 2})
    assert rows["error"].tolist() == ["not a readable image", None]
    assert len(rows["top"][1]) == 2


def test_pyfunc_decodes_text_as_base64_and_never_as_path(directory, query_files):
    pyfunc = mlflow.pyfunc.load_model(str(directory / "exported"))
    texts = [base64.encodebytes(encode_image(CLASS_IMAGES[0])).decode(), query_files[0]]
    rows = pyfunc.predict(pd.DataFrame({"image": texts}))
    assert rows["error"].tolist() == [None, "not a readable image"]


def test_export_contains_no_local_path(directory):
    for name, content in read_files(directory / "exported").items():
        assert name.endswith(".pyc") or sys.prefix.encode() not in content, name


def test_saving_changed_model_removes_outdated_graph(export_copy):
    model = hffsl.load(export_copy)
    model.remove_classes(LABELS[0])
    model.save(export_copy)
    with pytest.raises(hffsl.HffslError, match="--onnx` writes it"):
        hffsl.load_onnx(export_copy / "model.onnx")


def test_export_replaces_earlier_export_and_keeps_other_files(export_copy, tmp_path):
    (export_copy / "notes.txt").write_text("user content")
    make_classifier().save(tmp_path / "other")
    run_export(tmp_path / "other", export_copy)
    assert hffsl.load(export_copy).classes == CLASS_NAMES
    assert (export_copy / "notes.txt").read_text() == "user content"
    assert not list(export_copy.glob("*onnx*"))

    result = run_export(tmp_path / "other", tmp_path, succeeds=False)
    assert "is not empty and has no model.json" in result.stderr


def test_killed_export_leaves_old_or_new_model(export_copy, tmp_path):
    def export_other(output_directory):
        run_export(tmp_path / "other", output_directory)

    def load_classes(state):
        classes = hffsl.load(state).classes
        if classes == LABELS:
            assert hffsl.load_onnx(state / "model.onnx").classes == LABELS
        else:
            assert classes == CLASS_NAMES
            with pytest.raises(hffsl.HffslError, match="--onnx` writes it"):
                hffsl.load_onnx(state / "model.onnx")
        return classes

    make_classifier().save(tmp_path / "other")
    states = capture_crash_snapshots(
        export_copy, lambda: export_other(export_copy), tmp_path / "kills"
    )
    commit_index = [load_classes(state) for state in states].index(CLASS_NAMES)
    for state in (states[commit_index // 2], states[commit_index]):
        pyfunc = mlflow.pyfunc.load_model(str(state))
        assert pyfunc.predict(pyfunc.input_example)["label"][0] in load_classes(state)
        export_other(state)
        assert {path.name for path in state.iterdir()} == {p.name for p in export_copy.iterdir()}


def test_export_does_not_overwrite_changed_model(directory, export_copy):
    export_copy.chmod(0o700)
    model = hffsl.load(export_copy)
    model.add_classes({"teapot": CLASS_IMAGES})
    model.save(export_copy)
    result = run_export(directory / "saved", export_copy, succeeds=False)
    assert "would be overwritten" in result.stderr
    run_export(export_copy, export_copy)
    assert hffsl.load(export_copy).classes[-1] == "teapot"
    assert export_copy.stat().st_mode & 0o777 == 0o700


def test_load_onnx_rejects_newer_format_and_truncated_file(directory, tmp_path):
    content, file = (directory / "exported/model.onnx").read_bytes(), tmp_path / "model.onnx"
    file.write_bytes(content.replace(b'"format_version": 2', b'"format_version": 9'))
    with pytest.raises(hffsl.HffslError, match=r"model\.onnx has format 9"):
        hffsl.load_onnx(file)
    file.write_bytes(content[:1000])
    with pytest.raises(hffsl.HffslError, match=r"model\.onnx is corrupt"):
        hffsl.load_onnx(file)

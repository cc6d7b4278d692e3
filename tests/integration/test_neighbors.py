"""The nearest support images of a prediction, through each interface."""

import csv
import io
import json

import numpy as np
import pytest

import hffsl
from hffsl.errors import HffslError
from tests.support.commands import invoke_cli
from tests.support.http import create_client
from tests.support.images import make_drawing
from tests.support.models import make_classifier
from tests.support.workspaces import read_files, read_samples


@pytest.fixture
def support_file(trained_workspace):
    samples = read_samples(trained_workspace)
    return samples.loc[(samples["label"] == "late") & ~samples["query"], "file"].iloc[0]


def test_neighbors_equal_brute_force_search_of_support_images(trained_workspace, support_file):
    model, samples = hffsl.load(), read_samples(trained_workspace)
    support = samples[~samples["query"] & (samples["role"] != "val")]
    cosines = model.embed(support["file"]) @ model.embed(support_file)[0]
    [prediction] = model.predict(support_file, neighbors=3)
    expected = support.iloc[np.argsort(-cosines)[:3]]
    assert [x[:2] for x in prediction.neighbors] == [
        *zip(expected["file"], expected["label"], strict=True)
    ]
    assert [x.similarity for x in prediction.neighbors] == pytest.approx(
        sorted(cosines)[:-4:-1], abs=5e-3
    )
    assert model.predict(support_file)[0].neighbors == []
    assert len(model.predict(support_file, neighbors=10**6)[0].neighbors) == len(support)


def test_neighbors_follow_added_and_removed_classes_through_save(support_file, tmp_path):
    model, image = hffsl.load(), make_drawing("added", 0)
    model.add_images({"added": [image]})
    model.remove_classes(["base-00", "late"])
    model.save(tmp_path / "saved")
    added, removed = hffsl.load(tmp_path / "saved").predict([image, support_file], neighbors=500)
    assert added.neighbors[0][:2] == ("added/image 0", "added")
    assert {x.label for x in removed.neighbors} == set(model.classes)
    assert all(x.label in x.file for x in removed.neighbors)


def test_command_and_server_give_same_neighbors(trained_workspace, support_file):
    def predict(output_format):
        arguments = ("predict", support_file, "--neighbors", 2, "--format", output_format)
        return invoke_cli(trained_workspace.root, *arguments).stdout

    expected = json.loads(predict("jsonl"))["neighbors"]
    assert expected[0] == {
        "file": support_file,
        "label": "late",
        "similarity": pytest.approx(1, abs=1e-3),
    }
    assert json.loads(next(csv.DictReader(io.StringIO(predict("csv"))))["neighbors"]) == expected
    assert f"late ({support_file})" in predict("table")
    files = {"files": (trained_workspace.root / support_file).read_bytes()}
    with create_client(trained_workspace) as client:
        rows = [
            client.post(f"/predict?neighbors={k}", files=files).json()["predictions"][0]
            for k in (2, 0)
        ]
    assert rows[0]["neighbors"] == expected
    assert "neighbors" not in rows[1]


def test_export_has_file_names_only_on_request(trained_workspace, support_file, tmp_path):
    invoke_cli(trained_workspace.root, "export", tmp_path / "plain")
    invoke_cli(trained_workspace.root, "export", tmp_path / "named", "--file-names", "--onnx")
    assert not any(b"data/late" in content for content in read_files(tmp_path / "plain").values())
    models = (hffsl.load(tmp_path / "plain"), hffsl.load_onnx(tmp_path / "named/model.onnx"))
    nearest = [model.predict(support_file, neighbors=1)[0].neighbors[0][:2] for model in models]
    assert nearest == [(None, "late"), (support_file, "late")]


def test_model_without_index_rejects_neighbors_and_removes_stale_index(support_file, tmp_path):
    hffsl.load().save(tmp_path / "model")
    make_classifier().save(tmp_path / "model")
    assert not (tmp_path / "model/support.safetensors").exists()
    with pytest.raises(HffslError, match="has no neighbors"):
        hffsl.load(tmp_path / "model").predict(support_file, neighbors=1)

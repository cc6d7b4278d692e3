import csv
import io
import json
from dataclasses import replace

import pytest

from tests.support.commands import invoke_cli
from tests.support.models import CLASS_IMAGES, make_classifier

LABELS = ["=1+1", "[red]\x1b[2J", "a, b", "猫"]


@pytest.fixture
def run_predict(tmp_path):
    """Save a model and one image per class in `in/`, and return a runner for `hffsl predict`."""
    replace(make_classifier(), classes=LABELS).save(tmp_path / "model")
    (tmp_path / "in").mkdir()
    for index, image in enumerate(CLASS_IMAGES):
        image.save(tmp_path / "in" / f"{index}.png")

    def invoke_predict(*arguments, succeeds=True):
        return invoke_cli(tmp_path, "predict", "--model", "model", *arguments, succeeds=succeeds)

    return invoke_predict


def test_predict_jsonl_has_prediction_or_error_for_each_file(run_predict, tmp_path):
    (tmp_path / "in" / "2b.jpg").write_text("no image")
    result = run_predict("./in", "missing.png", "--format", "jsonl", "--top", "2", succeeds=False)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert rows.pop() == {"file": "missing.png", "error": "No such file or directory"}
    assert rows.pop(3) == {"file": "./in/2b.jpg", "error": "not a readable image"}
    assert [(row["file"], row["label"]) for row in rows] == [
        (f"./in/{index}.png", label) for index, label in enumerate(LABELS)
    ]
    assert list(rows[0]) == ["file", "label", "score", "known", "top"]
    assert len(rows[0]["top"]) == 2


def test_predict_csv_escapes_spreadsheet_formulas(run_predict):
    rows = csv.DictReader(io.StringIO(run_predict("in", "--format", "csv").stdout))
    assert [row["label"] for row in rows] == ["'=1+1", *LABELS[1:]]


def test_predict_table_prints_markup_and_escape_codes_literally(run_predict):
    lines = run_predict("in/1.png", "--top", "1").stdout.splitlines()
    assert lines[1].endswith("[red]\\x1b[2J")


def test_predict_follows_directory_symlinks_and_skips_cycles(run_predict, tmp_path):
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer/link").symlink_to(tmp_path / "in")
    (tmp_path / "in/cycle").symlink_to(tmp_path / "outer")
    lines = run_predict("outer", "--format", "jsonl").stdout.splitlines()
    expected = [f"outer/link/{index}.png" for index in range(4)]
    assert [json.loads(line)["file"] for line in lines] == expected


def test_predict_table_has_one_header_for_several_batches(run_predict, monkeypatch):
    monkeypatch.setattr("hffsl.utils.concurrency.BATCH_PIXELS", 1)
    lines = run_predict("in", "--top", "1").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["FILE", *(f"in/{n}.png" for n in range(4))]

"""`hffsl evaluate` and `hffsl.evaluate`."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import hffsl
from hffsl.errors import HffslError
from tests.support.commands import invoke_cli
from tests.support.images import make_drawing
from tests.support.pages import open_offline
from tests.support.workspaces import read_samples

LABELS = ["base-00", "base-01", "novel-00", "late"]
MARKUP = "<img src=x onerror=alert(1)>"


def write_images(directory, label, drawn_as=None, indices=range(100, 105)):
    (directory / label).mkdir(parents=True, exist_ok=True)
    for index in indices:
        make_drawing(drawn_as or label, index).save(directory / label / f"{index}.png")


@pytest.fixture
def images(trained_workspace):
    """Unseen images of LABELS, and of `novel-01`, whose images are all of another class."""
    directory = trained_workspace.root.parent / "held out"
    for label in LABELS:
        write_images(directory, label)
    write_images(directory, "novel-01", "novel-02")
    return directory


def run_json(path, *options):
    result = invoke_cli(Path.cwd(), "evaluate", path, "--format", "json", *options)
    return json.loads(result.stdout), result.stderr


def test_evaluate_agrees_with_count_over_predict(images):
    shutil.copy(images / "late/100.png", images / "late/copy.png")
    output = invoke_cli(Path.cwd(), "predict", images, "--format", "jsonl").stdout
    rows = [*map(json.loads, output.splitlines())]
    ranks = [[x["label"] == Path(row["file"]).parent.name for x in row["top"]] for row in rows]
    content, stderr = run_json(images)
    assert content["image_count"] == len(rows) == 26
    assert content["top1"] == 100 * sum(x[0] for x in ranks) / 26
    assert content["top5"] == 100 * sum(map(any, ranks)) / 26
    assert content["open_set"]["known_kept"] == 100 * sum(row["known"] for row in rows) / 26
    assert content["top1_interval"][0] < content["top1"] < content["top1_interval"][1]
    weakest = content["per_class"][0]
    assert (weakest["label"], weakest["recall"], weakest["confused_with"]) == (
        "novel-01",
        0,
        "novel-02",
    )
    assert (content["duplicates"], stderr) == ([], "")
    assert json.dumps(hffsl.evaluate(hffsl.load(), images).to_dict()) == json.dumps(content)
    assert "novel-01   0 of 5" in invoke_cli(Path.cwd(), "evaluate", images).stdout


def test_layouts_give_same_report(images, tmp_path):
    model = hffsl.load()
    shutil.copytree(images, tmp_path / "splits/test")
    # train/ lacks the other classes of test/, which the model has.
    write_images(tmp_path / "splits/train", "late", indices=range(200, 203))
    write_images(tmp_path / "splits/train", "base-00", indices=range(200, 203))
    shutil.copytree(images, tmp_path / "wrapped/week 12")
    (flat := tmp_path / "flat").mkdir()
    lines = ["file,label"]
    for number, file in enumerate(images.rglob("*.png")):
        lines.append(f"{shutil.copy(file, flat / f'{number}.png').name},{file.parent.name}")
    (flat / "labels.csv").write_text("\n".join(lines))
    archive = shutil.make_archive(tmp_path / "photos", "zip", images)
    mapping = {x.name: map(Image.open, x.iterdir()) for x in images.iterdir()}
    expected = hffsl.evaluate(model, images).per_class
    for source in (tmp_path / "splits", tmp_path / "wrapped", flat, archive, mapping):
        assert hffsl.evaluate(model, source).per_class.equals(expected), source
    assert hffsl.evaluate(model, images / "late").per_class["label"].tolist() == ["late"]


def test_unknown_classes_and_unreadable_files_are_reported_and_not_in_top1(images):
    expected, _ = run_json(images)
    write_images(images, "absent")
    (images / "late/broken.png").write_text("not an image")
    content, stderr = run_json(images)
    assert (content["top1"], content["image_count"]) == (expected["top1"], 25)
    predictions = hffsl.load().predict(images / "absent")
    assert content["open_set"]["unknown_caught"] == 20 * sum(not x.known for x in predictions)
    assert content["open_set"]["unknown_classes"] == ["absent"]
    assert [row["file"] for row in content["skipped"]] == [str(images / "late/broken.png")]
    assert "broken.png" in stderr
    assert "'absent'" in stderr


def test_copies_of_training_images_are_reported(images, trained_workspace, monkeypatch):
    samples = read_samples(trained_workspace)
    exact, resized = samples.loc[(samples["label"] == "late") & ~samples["query"], "file"][:2]
    shutil.copy(exact, images / "late/exact.png")
    Image.open(resized).resize((150, 150)).save(images / "late/large.jpg")
    model = hffsl.load()
    monkeypatch.chdir(images)  # From here, the model's file names lead nowhere.
    with pytest.warns(UserWarning, match="only exact|Duplicates") as records:
        assert exact in hffsl.evaluate(model, images).duplicates["training_file"].tolist()
    assert "only exact duplicates" in str(records[-1].message)
    monkeypatch.chdir(trained_workspace.data)
    monkeypatch.setattr("hffsl.evaluation.training_copies.IDENTICAL_SIMILARITY", 2)
    with pytest.warns(UserWarning, match="Duplicates of training images: 2 of 27"):
        report = hffsl.evaluate(model, images)
    assert report.duplicates["training_file"].tolist() == [exact, resized]
    assert report.top1_without_duplicates < report.top1


def test_invalid_arguments_are_named(images, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, message in (
        ((tmp_path / "empty",), "empty has no readable image"),
        ((tmp_path / "missing",), "missing does not exist"),
        ((images, "--report", images / "late/100.png"), "ends in .html"),
    ):
        assert message in invoke_cli(Path.cwd(), "evaluate", *arguments, succeeds=False).stderr
    with pytest.raises(HffslError, match="model should be"):
        hffsl.evaluate("model", images)


def test_report_shows_thumbnails_offline_and_names_as_text(images, browser, tmp_path):
    write_images(images, MARKUP)
    (images / "novel-01/100.png").rename(images / f"novel-01/{MARKUP}.png")
    run_json(images, "--report", tmp_path / "new/report.html")
    text = open_offline(browser, tmp_path / "new/report.html")
    assert "novel-01 → novel-02" in text
    assert f"novel-01/{MARKUP}.png" in text
    assert f"'{MARKUP}'" in text

"""The validate stage, with Great Expectations."""

import os
import shutil
import zipfile

import pandas as pd
import pytest

from hffsl.data import image_cache
from hffsl.data.discovery import read_source
from hffsl.errors import HffslError
from hffsl.pipeline.stages import validate
from tests.support.datasets import read_rejections
from tests.support.images import make_drawing, make_oversized_png, write_class
from tests.support.workspaces import make_params


def run_validate(workspace, **validate_params):
    return validate.run(workspace, make_params(validate=validate_params)).message


def test_validate_rejects_and_reports_invalid_files(workspace):
    valid_png = (workspace.data / "base/base-00/0.png").read_bytes()
    (workspace.data / "base/base-00/truncated.png").write_bytes(valid_png[:80])
    (workspace.data / "base/unlabeled.png").write_bytes(valid_png + b"\0")
    (workspace.data / "novel/invalid").mkdir()
    (workspace.data / "novel/invalid/empty.jpg").touch()

    assert "3 rejected" in run_validate(workspace)
    reasons = dict(read_rejections(workspace))
    assert reasons.pop("data/base/base-00/truncated.png").startswith("corrupt image")
    assert reasons == {
        "data/base/unlabeled.png": "not in a class directory",
        "data/novel/invalid/empty.jpg": "empty file",
        "data/novel/invalid": "class invalid has no valid image",
    }
    assert len(pd.read_parquet(workspace.dataset_index)) == 39 * 8


def test_validate_rejects_newer_of_two_duplicates(workspace):
    run_validate(workspace)
    shutil.copy(workspace.data / "val/val-00/0.png", workspace.data / "base/base-00/copy.png")
    assert ", 0 newly decoded" in run_validate(workspace)
    assert read_rejections(workspace) == [
        ("data/base/base-00/copy.png", "the same bytes as data/val/val-00/0.png")
    ]


def test_validate_excludes_same_class_duplicates_from_max_rejected(workspace):
    shutil.copy(workspace.data / "val/val-00/0.png", workspace.data / "val/val-00/copy.png")
    run_validate(workspace, max_rejected=0)
    assert [file for file, _ in read_rejections(workspace)] == ["data/val/val-00/copy.png"]


def test_validate_does_not_reread_archive_with_corrupt_image(workspace, monkeypatch):
    with zipfile.ZipFile(workspace.data / "novel/more.zip", "w") as archive:
        archive.writestr("novel-00/empty.png", b"")
        archive.writestr("novel-00/text.png", b"text")
    run_validate(workspace)
    rejected = workspace.rejected.read_text()
    monkeypatch.setattr(
        image_cache, "read_source", lambda source: pytest.fail(f"read {source.name}")
    )
    assert "2 rejected" in run_validate(workspace)
    assert workspace.rejected.read_text() == rejected


def test_validate_rereads_only_modified_files(workspace, monkeypatch):
    run_validate(workspace)
    modified_file = workspace.data / "base/base-00/0.png"
    original_stat = modified_file.stat()
    make_drawing("another", 0).save(modified_file)
    os.utime(modified_file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    read_names = []

    def record_read(source):
        read_names.append(source.name)
        return read_source(source)

    monkeypatch.setattr(image_cache, "read_source", record_read)
    assert "312 images of 39 classes, 1 newly decoded" in run_validate(workspace)
    assert read_names == ["data/base/base-00/0.png"]


def test_validate_skips_paths_in_dvcignore(workspace):
    (workspace.root / ".dvcignore").write_text("data/novel/novel-00\n7.png\n")
    assert f"{38 * 7} images of 38 classes" in run_validate(workspace)


def test_validate_preserves_class_names_as_strings(workspace):
    class_names = {"007", "NA", "null", "a, b", "=1+1", "猫"}
    for class_name in class_names:
        write_class(workspace.data, class_name, image_count=1)
    run_validate(workspace)
    assert set(pd.read_parquet(workspace.dataset_index)["label"]) >= class_names


def test_validate_above_max_rejected_keeps_index_and_escapes_report(workspace):
    run_validate(workspace)
    original_index = workspace.dataset_index.read_bytes()
    for index in range(40):
        (workspace.data / f"novel/novel-00/<img src=x>{index}.png").touch()

    with pytest.raises(HffslError, match=r"40 of 352 images .*max_rejected.*<img src=x>0\.png"):
        run_validate(workspace)
    assert workspace.dataset_index.read_bytes() == original_index
    report_html = workspace.data_docs.read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;0.png" in report_html
    assert "<img" not in report_html
    assert "<script" not in report_html


@pytest.mark.parametrize(
    ("modify_data", "message"),
    [
        pytest.param(
            lambda data: [file.unlink() for file in data.rglob("*.png")],
            "data/ has no images",
            id="no images",
        ),
        pytest.param(
            lambda data: [shutil.rmtree(data / role) for role in ("base", "novel")],
            "two or more",
            id="no served classes",
        ),
        pytest.param(
            lambda data: (data / "val/val-00").rename(data / "val/base-03"),
            r"more than one.*base-03",
            id="class with two roles",
        ),
        pytest.param(
            lambda data: write_class(data, "singleton", image_count=1),
            r"1 of 40 classes.*min_images.*singleton",
            id="class below min_images",
        ),
        pytest.param(
            lambda data: (data / "a.png").write_bytes(make_oversized_png()),
            r"data/a\.png: .*200 megapixels",
            id="oversized image",
        ),
        pytest.param(
            lambda data: (data / "more.zip").write_bytes(b"PK"),
            r"data/more\.zip: corrupt",
            id="truncated archive",
        ),
    ],
)
def test_validate_raises_and_writes_no_index_for_invalid_dataset(modify_data, message, workspace):
    modify_data(workspace.data)
    with pytest.raises(HffslError, match=message):
        run_validate(workspace, min_images=2)
    assert not workspace.dataset_index.exists()

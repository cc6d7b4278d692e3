import zipfile

import pytest

from hffsl.data.sources import omniglot
from tests.support.datasets import read_images_by_role, write_omniglot
from tests.support.file_server import serve_directory

EXPECTED_LABELS = {
    "base": ["base_abc/character0", "base_abc/character1"],
    "novel": ["novel_abc/character0", "novel_abc/character1"],
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    return write_omniglot(tmp_path / "source", monkeypatch)


def read_labels_by_role(data_directory):
    return {role: list(classes) for role, classes in read_images_by_role(data_directory).items()}


def test_download_omniglot_writes_base_and_novel_classes(source, tmp_path, monkeypatch):
    with serve_directory(source) as base_url:
        monkeypatch.setattr(omniglot, "BASE_URL", base_url)
        omniglot.download_omniglot(tmp_path / "data")
    assert read_labels_by_role(tmp_path / "data") == EXPECTED_LABELS


@pytest.mark.parametrize("extraction_directory", [None, ".", "images_background"])
def test_copy_omniglot_accepts_archived_or_extracted_source(extraction_directory, source, tmp_path):
    if extraction_directory:
        with zipfile.ZipFile(source / "images_background.zip") as archive:
            archive.extractall(source / extraction_directory)
        (source / "images_background.zip").unlink()
    (tmp_path / "data").mkdir()
    omniglot.copy_omniglot(source, tmp_path / "data")
    assert read_labels_by_role(tmp_path / "data") == EXPECTED_LABELS

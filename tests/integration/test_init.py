"""`create_workspace` overwrites no file, and removes what it created if it fails."""

import zipfile

import pytest

from hffsl.data.sources import omniglot
from hffsl.errors import HffslError
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.scaffold import create_workspace
from tests.support.commands import invoke_cli
from tests.support.datasets import (
    serve_class_map,
    write_imagenet64,
    write_noise_image,
    write_omniglot,
)
from tests.support.file_server import serve_directory


def test_create_workspace_rejects_existing_workspace(workspace):
    original_params = workspace.params_file.read_bytes()
    with pytest.raises(HffslError, match=r"has a params\.yaml already"):
        create_workspace(workspace.root, "glyphs", None)
    assert workspace.params_file.read_bytes() == original_params


def test_create_workspace_keeps_existing_data(workspace):
    workspace.params_file.unlink()
    workspace.pipeline_file.unlink()
    original_paths = sorted(workspace.data.rglob("*"))
    create_workspace(workspace.root, "glyphs", None)
    assert sorted(workspace.data.rglob("*")) == original_paths
    assert f"nfiles: {39 * 8}" in workspace.data_pointer.read_text()


def test_create_workspace_restores_existing_directory_on_failure(workspace, tmp_path):
    root = tmp_path / "new"
    root.mkdir()
    (root / "data").symlink_to(workspace.data)
    with pytest.raises(HffslError, match="symlink"):
        create_workspace(root, "glyphs", None)
    assert list(root.iterdir()) == [root / "data"]


@pytest.mark.parametrize("preset", ["tiny-imagenet", "imagenet64", "fungi"])
def test_create_workspace_reports_download_url_if_source_is_required(preset, tmp_path):
    with pytest.raises(HffslError, match=r"terms .* https://.* --from"):
        create_workspace(tmp_path / "new", preset, None)
    assert not (tmp_path / "new").exists()


def test_create_workspace_rejects_imagenet_source_without_wordnet_ids(tmp_path):
    write_noise_image(tmp_path / "source/teapot/0.png")
    with pytest.raises(HffslError, match=r"source/teapot/0\.png: .*not a WordNet ID"):
        create_workspace(tmp_path / "new", "tiny-imagenet", tmp_path / "source")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "response_body", [None, "<html>Please log in</html>"], ids=["404", "login page"]
)
def test_create_workspace_cleans_up_after_failed_class_map_download(response_body, tmp_path):
    source = tmp_path / "source"
    write_imagenet64(source)
    (source / "map_clsloc.txt").unlink()
    with serve_class_map(tmp_path / "server") as server_directory:
        if response_body:
            (server_directory / "map_clsloc.txt").write_text(response_body)
        with pytest.raises(
            HffslError, match=r"^put map_clsloc.txt beside the batches; could not download "
        ):
            create_workspace(tmp_path / "new", "imagenet64", source)
    assert not (tmp_path / "new").exists()


def test_create_workspace_cleans_up_after_omniglot_checksum_mismatch(tmp_path, monkeypatch):
    server_directory = write_omniglot(tmp_path / "server", monkeypatch)
    (server_directory / "images_evaluation.zip").write_bytes(b"something else")
    with serve_directory(server_directory) as base_url:
        monkeypatch.setattr(omniglot, "BASE_URL", base_url)
        with pytest.raises(HffslError, match=r"could not download .*images_evaluation.*--from"):
            create_workspace(tmp_path / "new", "omniglot", None)
    assert not (tmp_path / "new").exists()


def test_create_workspace_rejects_omniglot_source_with_unexpected_counts(tmp_path, monkeypatch):
    source = write_omniglot(tmp_path / "source", monkeypatch)
    with zipfile.ZipFile(source / "images_evaluation.zip", "a") as archive:
        archive.writestr("images_evaluation/extra/character0/0.png", b"")
    with pytest.raises(HffslError, match="41 images of 3 characters"):
        create_workspace(tmp_path / "new", "omniglot", source)


def test_create_workspace_restores_gitignore_on_failure(tmp_path):
    write_noise_image(tmp_path / "source/a/0.png")
    (root := tmp_path / "project").mkdir()
    (root / ".gitignore").write_text("data*")
    with pytest.raises(HffslError, match="git-ignored"):
        create_workspace(root, "drawings", tmp_path / "source")
    assert {path.name: path.read_text() for path in root.iterdir()} == {".gitignore": "data*"}


def test_init_copies_linked_directories_and_prints_the_layout(tmp_path):
    for path in (
        "source/train/a/0.png",
        "source/test/b/1.png",
        "source/#snapshot/0.png",
        "b/2.png",
    ):
        write_noise_image(tmp_path / path)
    (tmp_path / "source/train/b").symlink_to(tmp_path / "b")
    (tmp_path / "source/train/a/cycle").symlink_to(tmp_path / "source")
    output = invoke_cli(tmp_path, "init", "new", "--from", "source").stdout
    assert "3 images of 2 classes; layout: class directories; 2 train, 0 valid, 1" in output


def test_preflight_raises_for_linked_class_directory(workspace):
    (workspace.data / "novel/linked").symlink_to(workspace.data / "val/val-00")
    with pytest.raises(HffslError, match="data/novel/linked: a symlink to a directory"):
        run_stage("preflight", workspace)

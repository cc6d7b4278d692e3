"""Edits of data/: in each layout, undone, interrupted and concurrent."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from hffsl.config.io import write_params
from hffsl.curation import journal
from hffsl.curation.editor import Editor
from hffsl.errors import HffslError
from hffsl.workspace.paths import Workspace
from tests.support.images import encode_image, make_drawing, write_class
from tests.support.workspaces import SimulatedKillError, make_params, read_files

PHOTO = encode_image(make_drawing("upload", 0))


def write_classes(directory):
    for label in ("cup", "pot", "tea/green"):
        write_class(directory, label, 3)


def write_archive(data):
    write_classes(data.parent / "source")
    shutil.make_archive(data / "photos", "zip", data.parent / "source")
    shutil.rmtree(data.parent / "source")


def write_table(data):
    lines = ["file,label"]
    data.mkdir()
    for number, label in enumerate(["cup", "pot", "tea/green"] * 3):
        make_drawing(label, number).save(data / f"{number}.png")
        lines.append(f"{number}.png,{label}")
    (data / "labels.csv").write_text("\n".join(lines))


def write_splits(data):
    write_classes(data / "train")
    for label in ("cup", "pot", "tea/green"):
        (data / "test" / label).mkdir(parents=True)
        (data / "train" / label / "2.png").rename(data / "test" / label / "2.png")


LAYOUTS = {
    "directories": write_classes,
    "roles": lambda data: write_classes(data / "base"),
    "splits": write_splits,
    "archive": write_archive,
    "table": write_table,
}


def create_editor(root, layout="directories"):
    LAYOUTS[layout](root / "data")
    write_params(make_params(), root / "params.yaml")
    return Editor(Workspace(root))


def count_images(editor):
    return {label: len(images) for label, images in editor.scan().classes.items()}


def get_file(editor, label):
    return editor.scan().classes[label][-1].file


def list_contents(workspace):
    directories = (workspace.data, workspace.trash, workspace.inbox)
    return sorted(x.read_bytes() for directory in directories for x in directory.rglob("*.png"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_action_changes_classes_and_is_undone(layout, tmp_path):
    editor = create_editor(tmp_path, layout)
    original, [digest] = read_files(editor.workspace.data), editor.inbox.add_images([PHOTO], "x")
    other = encode_image(make_drawing("upload", 1))
    steps = [
        (lambda: editor.relabel_images([get_file(editor, "cup")], "pot"), {"cup": 2, "pot": 4}),
        (lambda: editor.add_images("pot", [("../labels.csv", other)]), {"pot": 5}),
        (lambda: editor.rename_class("pot", " <b>é</b> "), {"pot": 0, "<b>é</b>": 5}),
        (lambda: editor.accept_items([digest], "new"), {"new": 1}),
        (lambda: editor.remove_images([get_file(editor, "tea/green")]), {"tea/green": 2}),
        (lambda: editor.rename_class("cup", "tea/green", merges=True), {"cup": 0, "tea/green": 4}),
        (lambda: editor.retire_class("<b>é</b>"), {"<b>é</b>": 0}),
    ]
    history = []
    for act, changes in steps:
        before = count_images(editor)
        history.append((act().id, before))
        assert count_images(editor) == {k: v for k, v in (before | changes).items() if v}
    files = read_files(editor.workspace.data)
    assert all(files[name] == original[name] for name in original if not name.endswith(".png"))
    assert ("label-corrections.json" in files) == (layout in ("archive", "table"))
    for action_id, before in reversed(history):
        editor.undo(action_id)
        assert count_images(editor) == before
    assert read_files(editor.workspace.data) == original
    assert [item.label for item in editor.inbox.list_items()] == ["x"]


def test_correction_follows_renamed_archive_and_invalid_file_is_named(tmp_path):
    editor = create_editor(tmp_path, "archive")
    editor.retire_class("cup")
    (tmp_path / "data/photos.zip").rename(tmp_path / "data/renamed.zip")
    assert "cup" not in count_images(editor)
    (tmp_path / "data/renamed.zip").unlink()
    (tmp_path / "data/photos.zip/cup").mkdir(parents=True)  # Another image at a corrected path.
    (tmp_path / "data/photos.zip/cup/0.png").write_bytes(PHOTO)
    assert [*editor.scan().files] == ["data/photos.zip/cup/0.png"]
    (tmp_path / "data/label-corrections.json").write_text(json.dumps({"a.png": "cup"}))
    with pytest.raises(HffslError, match=r"data/label-corrections\.json should be"):
        editor.scan()


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", ".git", "", "a\\b", "a\0", "x" * 300])
def test_name_that_is_no_plain_path_changes_nothing(name, tmp_path):
    editor = create_editor(tmp_path)
    files = read_files(editor.workspace.data)
    for act in (
        lambda: editor.add_images(name, [("a.png", PHOTO)]),
        lambda: editor.rename_class("cup", name),
    ):
        with pytest.raises(HffslError, match="class name"):
            act()
    with pytest.raises(HffslError, match="no longer in the catalog"):
        editor.remove_images([f"data/{name}"])
    assert read_files(editor.workspace.data) == files
    assert not editor.workspace.trash.exists()


def test_ambiguous_or_conflicting_action_is_refused(tmp_path):
    editor = create_editor(tmp_path)
    existing = (tmp_path / "data/cup/0.png").read_bytes()
    first = editor.relabel_images(["data/cup/1.png"], "pot")
    editor.rename_class("pot", "jug")
    for act, message in (
        (lambda: editor.undo(first.id), "undo the later change first"),
        (lambda: editor.undo("../x"), "no action"),
        (lambda: editor.rename_class("cup", "base"), "reserved|would then be read"),
        (lambda: editor.rename_class("cup", "jug"), "merge instead"),
        (lambda: editor.add_images("jug", [("a.png", existing)]), "in the class 'cup' already"),
        (lambda: editor.add_images("jug", [("a.png", PHOTO), ("b.png", b"text")]), r"b\.png"),
    ):
        with pytest.raises(HffslError, match=message):
            act()
    assert count_images(editor) == {"cup": 2, "jug": 4, "tea/green": 3}


@pytest.mark.parametrize("is_cross_device", [False, True])
@pytest.mark.parametrize("step_count", range(6))
def test_killed_action_is_completed_or_absent(step_count, is_cross_device, tmp_path, monkeypatch):
    editor, steps = create_editor(tmp_path), iter(range(step_count))
    contents = list_contents(editor.workspace)

    def interrupt(function):
        def call_or_kill(*arguments):
            function(*arguments)
            if next(steps, None) is None:
                raise SimulatedKillError

        return call_or_kill

    def refuse_rename(*_):
        raise OSError(errno.EXDEV, "another device")

    with monkeypatch.context() as patch, suppress(SimulatedKillError):
        patch.setattr(Path, "rename", refuse_rename if is_cross_device else interrupt(Path.rename))
        patch.setattr(journal, "write_atomic", interrupt(journal.write_atomic))
        editor.rename_class("cup", "pot", merges=True)
    assert set(list_contents(editor.workspace)) == set(contents)
    restarted = Editor(editor.workspace)
    assert count_images(restarted) == {"pot": 6, "tea/green": 3}
    assert list_contents(editor.workspace) == contents
    restarted.undo(restarted.journal.list_ids()[0])
    assert count_images(restarted)["cup"] == 3


def test_failed_move_reverts_action(tmp_path):
    editor = create_editor(tmp_path)
    (tmp_path / "data/notes").write_text("A file has the name of the new class's directory.")
    with pytest.raises(HffslError, match="nothing was changed"):
        editor.rename_class("cup", "notes")
    assert count_images(editor)["cup"] == 3


def test_concurrent_editors_lose_no_image(tmp_path):
    workspace = create_editor(tmp_path).workspace
    contents = list_contents(workspace)

    def edit(index):
        editor = Editor(workspace)
        with suppress(HffslError):
            if index % 3 == 0:
                return editor.relabel_images([f"data/cup/{index // 3 % 3}.png"], "pot")
            return (
                editor.rename_class("cup", f"c{index}") if index % 2 else editor.retire_class("pot")
            )

    with ThreadPoolExecutor(4) as pool:
        actions = [*filter(None, pool.map(edit, range(12)))]
    assert len(actions) == len(Editor(workspace).journal.list_ids()) > 1
    assert list_contents(workspace) == contents

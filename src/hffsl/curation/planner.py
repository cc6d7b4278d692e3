"""Turns changes of images' labels into the steps of an `Action`.

A file whose directory gives its label is moved. Any other gets an entry in the corrections file, so
that archives and label files stay as they are.
"""

import os
import re
from dataclasses import replace
from pathlib import PurePosixPath

from hffsl.curation.catalog import Catalog
from hffsl.curation.journal import Action, Edit, Move, format_entries
from hffsl.data.annotations.corrections import CORRECTIONS_FILE, Correction
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.discovery import ImageFile
from hffsl.data.entries import Entry, create_entry
from hffsl.data.file_types import clean_name, is_system_name
from hffsl.errors import HffslError
from hffsl.utils.files import read_entries
from hffsl.workspace.paths import Workspace

CORRECTIONS_PATH = f"data/{CORRECTIONS_FILE}"
# With these, a file other than the image refers to its path.
ANNOTATED_FORMATS = {"label files", "ImageNet", "ImageNet64", "Fungi"}
MAX_NAME_BYTES = 200
FORBIDDEN_CHARACTER = re.compile(r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def parse_class_name(text: str) -> str:
    """Return `text` as the name of a class directory, in which "/" separates subdirectories."""
    parts = [*map(clean_name, text.split("/"))]
    if not any(parts):
        raise HffslError("the class name is empty")
    if FORBIDDEN_CHARACTER.search(name := "/".join(parts)):
        raise HffslError(f"the class name {text!r} has a backslash or a control character")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise HffslError(f"the class name is longer than {MAX_NAME_BYTES} bytes")
    if not all(parts) or any(map(is_system_name, parts)):
        cause = "each part between slashes needs a name that is not a hidden or system one"
        raise HffslError(f"{text!r} cannot be a class name: {cause}")
    return name


class Planner:
    """Collects the steps for changes to `catalog`, the current one of `workspace`."""

    def __init__(self, workspace: Workspace, catalog: Catalog) -> None:
        self.action, self._workspace, self._catalog = Action(), workspace, catalog
        self._corrections = read_entries(workspace.root / CORRECTIONS_PATH)
        self._is_annotated = not ANNOTATED_FORMATS.isdisjoint(catalog.layout.formats)
        self._expected_labels: dict[str, str | None] = {}
        self._added_entries: list[Entry] = []
        self._class_directories: dict[tuple[str, str], str | None] = {}

    def remove_image(self, image: Entry) -> None:
        if self._is_movable(image):
            self._move_image(image, self.action.get_trash_path(image.file), None)
        else:
            self._correct_image(image, None)

    def relabel_image(self, image: Entry, label: str) -> None:
        directory = None
        if self._is_movable(image):
            directory = self._find_class_directory(label, image.split)
            if label not in self._catalog.classes:  # Beside the old class, with its role and split.
                directory = self._get_directory(image).removesuffix(image.label) + label
        if directory:
            self._move_image(
                image, self._choose_path(directory, PurePosixPath(image.file).name, image), label
            )
        else:
            self._correct_image(image, label)

    def add_file(self, source: str, name: str, digest: str, label: str) -> None:
        """Move the file `source`, from outside data/, into the class `label` as `name`."""
        role = next((x.role for x in self._catalog.classes.get(label, [])), "novel")
        directory = self._find_class_directory(label, "")
        directory = directory or f"data/{role}/{parse_class_name(label)}"
        image = Entry(source, role, label, digest)
        self._move_image(image, self._choose_path(directory, name, image), label)

    def finish(self, description: str) -> Action:
        """Return the action, unless data/ would then be read with other labels than intended."""
        moved = {move.source for move in self.action.moves} | {CORRECTIONS_PATH}
        entries = [entry for entry in self._catalog.entries if entry.file not in moved]
        corrections = ImageFile(CORRECTIONS_PATH, (), format_entries(self._corrections).encode())
        images = resolve_layout([*entries, *self._added_entries, create_entry(corrections)]).images
        actual = {image.file: image.label for image in images if not image.error}
        # The test images of a class are ignored once it has no others.
        kept = (x for x in self._catalog.files.values() if x.split != "test" or x.file in actual)
        for file, label in ({x.file: x.label for x in kept} | self._expected_labels).items():
            if actual.get(file) != label:
                result = f"the class {actual[file]!r}" if actual.get(file) else "no class"
                raise HffslError(f"{file} would then be read as {result}; use another class name")
        return replace(self.action, description=description)

    def _get_directory(self, image: Entry) -> str:
        return image.file.rpartition("/")[0]

    def _is_movable(self, image: Entry) -> bool:
        path, key = self._workspace.root / image.file, image.file.removeprefix("data/")
        is_plain = (
            self._get_directory(image).endswith(f"/{image.label}") and key not in self._corrections
        )
        return is_plain and not self._is_annotated and path.is_file() and not path.is_symlink()

    def _find_class_directory(self, label: str, split: str) -> str | None:
        """Return a directory of the class `label`, for training images or for the other `split`."""
        splits = ("", "train") if split in ("", "train") else (split,)
        if (key := (label, splits[0])) not in self._class_directories:
            images = (x for x in self._catalog.classes.get(label, []) if x.split in splits)
            directories = map(self._get_directory, filter(self._is_movable, images))
            self._class_directories[key] = next(directories, None)
        return self._class_directories[key]

    def _choose_path(self, directory: str, name: str, image: Entry) -> str:
        """Return an unused path in `directory`, which is checked to be in data/."""
        root, path = self._workspace.root, PurePosixPath(directory, name)
        if not (root / directory).resolve().is_relative_to(self._workspace.data.resolve()):
            raise HffslError(f"{directory} is a link to a directory outside data/")
        while os.path.lexists(root / path) or str(path) in self._expected_labels:
            path = path.with_stem(f"{path.stem}-{image.digest[:4]}")
        return str(path)

    def _move_image(self, image: Entry, destination: str, label: str | None) -> None:
        self.action.moves.append(Move(image.file, destination))
        self._expected_labels[image.file] = None
        if label:
            self._expected_labels[destination] = label
            entry = create_entry(ImageFile(destination, tuple(destination.split("/")[1:-1])))
            self._added_entries.append(entry._replace(digest=image.digest))

    def _correct_image(self, image: Entry, label: str | None) -> None:
        key = image.file.removeprefix("data/")
        previous, correction = self._corrections.get(key), Correction(label, image.digest)._asdict()
        self.action.edits.append(Edit(CORRECTIONS_PATH, key, previous, correction))
        self._corrections[key], self._expected_labels[image.file] = correction, label

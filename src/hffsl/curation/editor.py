"""Everything that a person can do to a catalog. Each method is one action, which can be undone."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from hffsl.config.io import read_params
from hffsl.curation.catalog import Catalog
from hffsl.curation.inbox import Inbox, InboxItem, detect_suffix
from hffsl.curation.journal import Action, Edit, Journal, Move
from hffsl.curation.planner import Planner, parse_class_name
from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.utils.concurrency import map_in_threads
from hffsl.utils.files import create_ignored_directory, read_entries, write_atomic
from hffsl.utils.hashing import compute_digest
from hffsl.utils.text import format_count
from hffsl.workspace.paths import Workspace

MAX_STEM_LENGTH = 40


class Editor:
    """Edits the data/ of `workspace`. It is thread-safe, and plans each action on current data."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.journal, self.inbox = Journal(workspace), Inbox(workspace.inbox)
        self.catalog: Catalog | None = None
        """The result of the last `scan`."""
        self._lock = threading.RLock()

    def scan(self) -> Catalog:
        """Return the current catalog, after completing any action that a kill has interrupted."""
        with self._lock, self.journal.lock():
            return self._scan()

    def add_images(
        self, label: str, images: list[tuple[str, bytes]], *, is_new: bool = False
    ) -> Action:
        """Add `images`, each a file name and content, to `label`: a new class if `is_new`."""
        preprocessing = Preprocessing(**read_params(self.workspace.params_file).image.model_dump())
        map_in_threads(lambda image: preprocessing.decode(image[1], image[0]), images)
        with self._plan() as (planner, catalog):
            label = resolve_label(catalog, label)
            if is_new and label in catalog.classes:
                raise HffslError(f"the class {label!r} exists; add the photos on its page")
            files = {}
            for digest, (name, content) in {compute_digest([x[1]]): x for x in images}.items():
                if _is_new_image(catalog, digest, name, label):
                    stem = re.sub(r"[\W_]+", "-", PurePath(name).stem)[:MAX_STEM_LENGTH].strip("-")
                    name = f"{stem or 'photo'}-{digest[:8]}{detect_suffix(content)}"
                    files[source := planner.action.get_trash_path(name)] = content
                    planner.add_file(source, name, digest, label)
            if not files:
                raise HffslError(f"there is no photo that {label!r} does not have already")
            action = planner.finish(f"Added {format_count(len(files), 'photo')} to “{label}”")
            create_ignored_directory(self.workspace.trash)
            for source, content in files.items():
                write_atomic(self.workspace.root / source, content)
            return self._apply(action)

    def relabel_images(self, files: list[str], label: str) -> Action:
        """Give the images `files` the existing or new class `label`."""
        with self._plan() as (planner, catalog):
            label = resolve_label(catalog, label)
            if not (images := [x for x in catalog.get_images(files) if x.label != label]):
                raise HffslError(f"the selection is in {label!r} already")
            for image in images:
                planner.relabel_image(image, label)
            count = format_count(len(images), "photo")
            return self._apply(planner.finish(f"Moved {count} to “{label}”"))

    def remove_images(self, files: list[str]) -> Action:
        """Take the images `files` out of the catalog."""
        with self._plan() as (planner, catalog):
            for image in (images := catalog.get_images(files)):
                planner.remove_image(image)
            count = format_count(len(images), "photo")
            return self._apply(planner.finish(f"Removed {count} from “{images[0].label}”"))

    def rename_class(self, label: str, new_label: str, *, merges: bool = False) -> Action:
        """Give all images of `label` the class `new_label`, which exists only if `merges`."""
        with self._plan() as (planner, catalog):
            images, new_label = catalog.get_class(label), resolve_label(catalog, new_label)
            if merges:
                catalog.get_class(new_label)
            if new_label == label or (new_label in catalog.classes and not merges):
                raise HffslError(
                    f"the class {new_label!r} exists" + "; merge instead" * (new_label != label)
                )
            for image in images:
                planner.relabel_image(image, new_label)
            template = "Merged “{}” into “{}”" if merges else "Renamed “{}” to “{}”"
            return self._apply(planner.finish(template.format(label, new_label)))

    def retire_class(self, label: str) -> Action:
        """Take all images of `label` out of the catalog."""
        with self._plan() as (planner, catalog):
            for image in catalog.get_class(label):
                planner.remove_image(image)
            return self._apply(planner.finish(f"Retired “{label}”"))

    def accept_items(self, digests: list[str], label: str) -> Action:
        """Move the inbox's images `digests` to the existing or new class `label`."""
        with self._plan() as (planner, catalog):
            label, items = resolve_label(catalog, label), self._get_items(digests)
            for item in items:
                source, files = str(item.file.relative_to(self.workspace.root)), _list_files(item)
                if _is_new_image(catalog, item.digest, "the photo", label):
                    planner.add_file(
                        source, f"inbox-{item.digest[:12]}{item.file.suffix}", item.digest, label
                    )
                    files.remove(item.file)
                self._trash_files(planner.action, files)
            count = format_count(len(items), "photo")
            action = planner.finish(f"Added {count} from the inbox to “{label}”")
            with self.inbox.get_lock():  # Only briefly, since the server waits for it.
                self.journal.apply(action)
            self._scan()
            return action

    def discard_items(self, digests: list[str]) -> Action:
        """Move the inbox's images `digests` to the trash."""
        with self._lock, self.journal.lock(), self.inbox.get_lock():
            items = self._get_items(digests)
            action = Action(f"Discarded {format_count(len(items), 'photo')} from the inbox")
            self._trash_files(action, [file for item in items for file in _list_files(item)])
            self.journal.apply(action)
            return action

    def dismiss_finding(self, key: str, description: str) -> Action:
        """Record that the finding with `key` is no fault."""
        with self._lock, self.journal.lock():
            if key in read_entries(file := self.workspace.dismissals):
                raise HffslError("this finding is dismissed already")
            action = Action(
                f"Dismissed {description}", edits=[Edit(file.name, key, None, description)]
            )
            self.journal.apply(action)
            return action

    def undo(self, action_id: str) -> Action:
        """Revert the action `action_id`."""
        with self._lock, self.journal.lock():
            action = self.journal.undo(action_id)
            self._scan()
            return action

    @contextmanager
    def _plan(self) -> Iterator[tuple[Planner, Catalog]]:
        with self._lock, self.journal.lock():
            yield Planner(self.workspace, catalog := self._scan()), catalog

    def _scan(self) -> Catalog:
        params = read_params(self.workspace.params_file)
        self.catalog = Catalog.scan(self.workspace, params, self.catalog)
        return self.catalog

    def _apply(self, action: Action) -> Action:
        self.journal.apply(action)
        self._scan()
        return action

    def _get_items(self, digests: list[str]) -> list[InboxItem]:
        items = {item.digest: item for item in self.inbox.list_items()}
        if not digests or not items.keys() >= set(digests):
            raise HffslError(
                "the photo is no longer in the inbox" if digests else "no photo is selected"
            )
        return [items[digest] for digest in dict.fromkeys(digests)]

    def _trash_files(self, action: Action, files: list[Path]) -> None:
        paths = (str(file.relative_to(self.workspace.root)) for file in files)
        action.moves.extend(Move(path, action.get_trash_path(path)) for path in paths)


def resolve_label(catalog: Catalog | None, text: str) -> str:
    """An existing class may have a name, from a label file, that no directory can have."""
    return text if catalog and text in catalog.classes else parse_class_name(text)


def _is_new_image(catalog: Catalog, digest: str, name: str, label: str) -> bool:
    """Return False if `label` has the image already, and raise if another class has."""
    if (existing := catalog.digests.get(digest)) and existing.label != label:
        raise HffslError(f"{name} is in the class {existing.label!r} already; move it from there")
    return existing is None


def _list_files(item: InboxItem) -> list[Path]:
    return [item.file, item.metadata_file] if item.label else [item.file]

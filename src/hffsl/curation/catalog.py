"""The images and classes that a workspace's data/ has now."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from hffsl.config.schema import Params
from hffsl.data.annotations.resolve import Layout, resolve_layout
from hffsl.data.entries import Entry
from hffsl.data.image_cache import ImageCache
from hffsl.errors import HffslError
from hffsl.pipeline.artifacts import open_images
from hffsl.workspace.data_snapshot import take_data_snapshot
from hffsl.workspace.paths import Workspace


@dataclass(frozen=True)
class Catalog:
    entries: list[Entry]
    """Before any dataset format is applied."""
    layout: Layout
    pixels: ImageCache
    data_digest: str
    """That of a snapshot from before the scan."""
    files: dict[str, Entry]
    """Each labeled, readable image, by its path."""
    digests: dict[str, Entry]
    """The first of `files` with each digest."""
    classes: dict[str, list[Entry]]
    """The `files` of each class."""

    @classmethod
    def scan(cls, workspace: Workspace, params: Params, previous: Self | None = None) -> Self:
        """Return the current catalog, which is `previous` if data/ is unchanged."""
        digest = take_data_snapshot(workspace).digest
        if previous and previous.data_digest == digest:
            return previous
        pixels = open_images(workspace, params)
        entries = pixels.scan_sources() if workspace.data.is_dir() else []
        layout, classes = resolve_layout(entries), defaultdict(list)
        files = {image.file: image for image in layout.images if image.label and not image.error}
        for image in files.values():
            classes[image.label].append(image)
        digests = {image.digest: image for image in reversed(files.values())}
        return cls(entries, layout, pixels, digest, files, digests, dict(classes))

    def get_images(self, files: list[str]) -> list[Entry]:
        """Return the images `files`. No other name is ever used as a path."""
        if missing := [file for file in files if file not in self.files]:
            raise HffslError(f"{missing[0]} is no longer in the catalog")
        if not files:
            raise HffslError("no image is selected")
        return [self.files[file] for file in dict.fromkeys(files)]

    def get_class(self, label: str) -> list[Entry]:
        """Return the images of the class `label`."""
        if label not in self.classes:
            raise HffslError(f"there is no class {label!r}")
        return self.classes[label]

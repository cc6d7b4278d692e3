"""The record of a dataset file, without its content, on which the dataset formats work."""

from typing import NamedTuple

from hffsl.data.discovery import ImageFile, parse_role_and_label
from hffsl.data.file_types import PUBLISHED_ANNOTATIONS, is_annotation_file
from hffsl.utils.hashing import compute_digest


class Entry(NamedTuple):
    """An image, or an annotation file: a table, or the annotations of a published dataset."""

    file: str
    role: str
    label: str
    digest: str
    error: str | None = None
    """The reason that the image is rejected, if it is."""
    annotation_text: str | None = None
    """The content of an annotation file; None for an image."""
    split: str = ""
    """One of "train", "valid" and "test", if the dataset says so."""
    ignored: str = ""
    archive_stem: str = ""
    """These two are as in `ImageFile`."""

    @property
    def base_name(self) -> str:
        """The last component of `file`, in lowercase."""
        return self.file.rpartition("/")[2].lower()


def create_entry(file: ImageFile) -> Entry:
    """Return the entry for `file`. Raise `HffslError` if it is an unreadable annotation file."""
    role, label = parse_role_and_label(file.directories)
    fields = (file.name, role, label, compute_digest([file.content]))
    entry = Entry(*fields, split=file.split, ignored=file.ignored, archive_stem=file.archive_stem)
    if file.ignored or not is_annotation_file(file.name):
        return entry
    if file.error:
        raise file.error
    # A file such as train.json may be unrelated to the images. A table's reader needs its bytes.
    errors = "replace" if entry.base_name in PUBLISHED_ANNOTATIONS else "surrogateescape"
    return entry._replace(annotation_text=file.content.decode("utf-8-sig", errors))

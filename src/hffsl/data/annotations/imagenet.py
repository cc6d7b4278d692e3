"""ImageNet directories and Tiny ImageNet: a class is a wnid, with images in train/ and val/."""

import re
from collections.abc import Iterator
from posixpath import dirname, split

from hffsl.data.entries import Entry
from hffsl.data.file_types import TINY_IMAGENET_ANNOTATIONS
from hffsl.data.wordnet import WNID, is_wnid
from hffsl.errors import HffslError

TRAIN_DIRECTORY = re.compile(rf"(?:.*/)?train/({WNID.pattern})(?:/images)?")
# Matched against "role/label": a val/ in the dataset root is parsed as a role, not into the label.
VAL_DIRECTORY = re.compile(rf"(?:.*/)?val/(?:images/)?({WNID.pattern})(?:/images)?")


def apply_imagenet(entries: list[Entry]) -> list[Entry]:
    """Return `entries` with the train/ and val/ images of each wnid merged into one class.

    A wnid without training images is unchanged, because val/ may be its role directory.
    """
    for annotation in [entry for entry in entries if entry.base_name == TINY_IMAGENET_ANNOTATIONS]:
        entries = list(_apply_val_annotations(entries, annotation))

    classes = sorted({(entry.role, entry.label) for entry in entries})
    matches = {(role, label): TRAIN_DIRECTORY.fullmatch(label) for role, label in classes}
    merged_classes = {key: (key[0], match[1]) for key, match in matches.items() if match}
    roles = {wnid: role for role, wnid in merged_classes.values()}
    for role, label in classes:
        if (match := VAL_DIRECTORY.fullmatch(f"{role}/{label}")) and match[1] in roles:
            merged_classes[role, label] = roles[match[1]], match[1]

    def relabel_entry(entry: Entry) -> Entry:
        target = merged_classes.get((entry.role, entry.label))
        return entry._replace(role=target[0], label=target[1]) if target else entry

    return [*map(relabel_entry, entries)]


def _apply_val_annotations(entries: list[Entry], annotation: Entry) -> Iterator[Entry]:
    """Label val/images as if it had class directories, and ignore the unlabeled test/images."""
    val_root = dirname(annotation.file)
    val_directory, test_directory = f"{val_root}/images", f"{dirname(val_root)}/test/images"
    # Many users have already moved the images to class directories.
    is_flat = any(dirname(entry.file) == val_directory for entry in entries)
    wnids = _parse_val_annotations(annotation.file, annotation.annotation_text) if is_flat else {}
    for entry in entries:
        directory, name = split(entry.file)
        if directory == val_directory and name in wnids:
            yield entry._replace(label=entry.label.removesuffix("images") + wnids[name])
        elif directory == val_directory:
            yield entry._replace(label="", error=entry.error or f"not in {annotation.file}")
        elif directory == test_directory:
            yield entry._replace(ignored="unlabeled test image")
        else:
            yield entry


def _parse_val_annotations(name: str, text: str | None) -> dict[str, str]:
    """Return the wnid of each file name in `text`. Error messages quote `name`."""
    wnids = {}
    for line_number, line in enumerate((text or "").splitlines(), start=1):
        match line.split():
            case [file_name, wnid, *_] if is_wnid(wnid):
                wnids[file_name] = wnid
            case [_, *_]:
                raise HffslError(f"{name}, line {line_number}: expected `file wnid`")
    return wnids

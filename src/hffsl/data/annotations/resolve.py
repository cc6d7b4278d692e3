"""Applies every dataset format to the entries, whose labels start as their directory paths.

A format is a function that takes all entries and returns them with the labels, roles, splits and
errors that it knows. It returns them unchanged if the dataset does not have that format.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from hffsl.data.annotations.class_archives import apply_class_archives
from hffsl.data.annotations.corrections import (
    CORRECTIONS_FILE,
    apply_corrections,
    split_corrections,
)
from hffsl.data.annotations.fungi import apply_fungi
from hffsl.data.annotations.imagenet import apply_imagenet
from hffsl.data.annotations.imagenet64 import apply_imagenet64
from hffsl.data.annotations.label_files import apply_label_files
from hffsl.data.annotations.masks import apply_masks
from hffsl.data.annotations.role_directories import apply_nested_roles, check_reserved_names
from hffsl.data.annotations.split_classes import UNMATCHED_TEST_IMAGE, match_split_classes
from hffsl.data.annotations.split_directories import apply_split_directories, confirm_split_archives
from hffsl.data.entries import Entry

type Format = Callable[[list[Entry]], list[Entry]]

# In the order of application, each with any name that it has in the dataset summary.
FORMATS: tuple[tuple[str, Format], ...] = (
    ("ImageNet", apply_imagenet),
    ("ImageNet64", apply_imagenet64),
    ("Fungi", apply_fungi),
    ("an archive for each class", apply_class_archives),
    ("role directories", apply_nested_roles),
    ("annotation masks", apply_masks),
    ("", confirm_split_archives),
    ("", apply_split_directories),
    ("label files", apply_label_files),
)


class Layout(NamedTuple):
    images: list[Entry]
    """With final labels, and an error entry for each listed image that is missing."""
    formats: list[str]
    """The names of the formats that applied."""
    ignored: Counter[str]
    """The number of ignored files, by cause."""


def resolve_layout(entries: Iterable[Entry], *, keeps_all_tests: bool = False) -> Layout:
    """Apply each of FORMATS to `entries`, then any corrections, and match the splits' classes.

    With `keeps_all_tests`, the images include those of test classes without training images.
    """
    kept_causes = ("", UNMATCHED_TEST_IMAGE) if keeps_all_tests else ("",)
    ignored: Counter[str] = Counter()

    def remove_ignored(entries: list[Entry]) -> list[Entry]:
        ignored.update(entry.ignored for entry in entries if entry.ignored not in kept_causes)
        return [entry for entry in entries if entry.ignored in kept_causes]

    current, corrections = split_corrections(remove_ignored(list(entries)))
    correct = partial(apply_corrections, corrections=corrections)
    last_steps: list[tuple[str, Format]] = [(CORRECTIONS_FILE, correct), ("", match_split_classes)]
    formats = {}
    for name, apply_format in (*FORMATS, *last_steps):
        result = apply_format(current)
        if name and _select_images(result) != _select_images(current):
            formats[name] = True
        current = remove_ignored(result)
    check_reserved_names(images := _select_images(current))
    return Layout(images, list(formats), ignored)


def _select_images(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.annotation_text is None]

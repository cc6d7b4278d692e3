"""Decides which tables of a dataset are label files, and matches their rows with its images."""

import re
from collections import Counter, defaultdict
from pathlib import PurePosixPath

from hffsl.data.annotations.file_matching import FileMatcher
from hffsl.data.annotations.label_rows import Row, parse_rows
from hffsl.data.annotations.tables import read_table
from hffsl.data.entries import Entry
from hffsl.data.file_types import (
    IMAGE_DIRECTORY_NAME,
    PUBLISHED_ANNOTATIONS,
    find_split_word,
    is_named_as_labels,
    parse_split,
)
from hffsl.errors import HffslError
from hffsl.imaging.decode import SUFFIXES

type Matches = list[tuple[Row, list[str]]]
"""Each row of a table, with the files that it may name."""

# With more images in no class directory, a table that cannot be read must be their label file.
MAX_UNLABELED_FRACTION = 0.25
MAX_UNLABELED_COUNT = 20
# In a class directory, at least this fraction of a table's labels would agree.
MIN_AGREEMENT = 0.75
PREDICTIONS_NAME = re.compile("submission|predict")
IMAGE_NAME = re.compile(rf"(?i)\w({'|'.join(map(re.escape, SUFFIXES))})\b")


def select_label_files(tables: list[Entry], images: dict[str, Entry]) -> dict[Entry, Matches]:
    """Match the rows of each table that applies. Raise for an unreadable one that is needed."""
    classes = {x for x in {image.label for image in images.values()} if not is_generic_label(x)}
    # A single directory cannot be the only class.
    unlabeled = {file for file, x in images.items() if x.label not in classes or len(classes) < 2}
    limit = min(MAX_UNLABELED_COUNT, MAX_UNLABELED_FRACTION * len(images))
    remaining = {file for file in unlabeled if get_split(images[file]) != "test"}
    matcher, matches_by_table, errors = FileMatcher(images), {}, []
    for table in sorted(tables, key=lambda table: not is_named_as_labels(table.file)):
        if PREDICTIONS_NAME.search(table.base_name):
            continue
        is_required = _must_have_labels(table)
        try:
            matches = _match_rows(table, matcher, guess=is_required or len(unlabeled) > limit)
        except HffslError as error:
            if is_required:
                raise
            errors.append(error)
            continue
        labels = {files[0]: row.label for row, files in matches if len(files) == 1}
        is_needed = 2 * len(unlabeled.intersection(labels)) > len(labels)
        is_named = is_named_as_labels(table.file) and 2 * len(labels) > len(matches)
        if is_required or is_needed or is_named or _contradicts_directories(labels, images):
            matches_by_table[table] = matches
            remaining.difference_update(labels)
    if errors and len(remaining) > limit:
        raise errors[0]
    return matches_by_table


def is_generic_label(label: str) -> bool:
    """Return whether `label` is no directory, or one such as images/ or train/."""
    name = label.rpartition("/")[2]
    return bool(not name or parse_split(name) or IMAGE_DIRECTORY_NAME.fullmatch(name))


def get_split(image: Entry) -> str:
    """Return the split of `image`, given that a label file and no directory names its class."""
    return image.split or next(filter(None, map(parse_split, image.label.split("/"))), "")


def _must_have_labels(table: Entry) -> bool:
    """Other files, such as metadata.csv or label_map.csv, may have captions or only class names."""
    path = PurePosixPath(table.base_name)
    if path.name in PUBLISHED_ANNOTATIONS:
        return False
    if path.stem == "labels" and path.suffix not in (".json", ".txt"):
        return True
    is_named = is_named_as_labels(path.name) and "metadata" not in path.stem
    is_text = path.suffix in (".csv", ".tsv", ".txt")
    return is_named and is_text and IMAGE_NAME.search(table.annotation_text or "") is not None


def _contradicts_directories(labels: dict[str, str], images: dict[str, Entry]) -> bool:
    """Return whether the directories of the labeled files mix classes, as shelf1/ may."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for file, label in labels.items():
        counts[images[file].label][label] += 1
    return sum(max(x.values()) for x in counts.values()) < MIN_AGREEMENT * len(labels)


def _match_rows(table: Entry, matcher: FileMatcher, guess: bool) -> Matches:
    def is_image(cell: str) -> bool:
        return bool(
            cell and (matcher.match_exactly(cell, name) or matcher.match_loosely(cell, name))
        )

    name, text = table.file, table.annotation_text or ""
    lines = text.splitlines() if find_split_word(table.base_name) == "test" else []
    if lines and not re.search("[,;\t{]", text):  # A list of the unlabeled test images.
        rows = [Row(name, line.strip(), "", "test") for line in lines]
    else:
        content = read_table(name, text.encode(errors="surrogateescape"))
        rows = list(parse_rows(name, content, is_image, guess))
    exact_files = [matcher.match_exactly(row.file, name) for row in rows]
    listed_files = set(exact_files)

    def match_row(row: Row) -> list[str]:
        """A missing shelf2/1.jpg must not match shelf1/1.jpg, which has a row of its own."""
        files = matcher.match_loosely(row.file, name)
        return [] if len(files) == 1 and files[0] in listed_files else files

    return [(row, [x] if x else match_row(row)) for row, x in zip(rows, exact_files, strict=True)]

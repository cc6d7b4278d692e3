"""The dataset index: a row for each image file, with its role, label, digest and any error."""

from collections.abc import Iterable
from itertools import count

import pandas as pd

from hffsl.data.entries import Entry
from hffsl.data.file_types import TEST_ROLE

COLUMNS = ["file", "role", "label", "digest"]
SAME_BYTES_PREFIX = "the same bytes as "


def build_dataset_index(entries: Iterable[Entry], previous: pd.DataFrame | None) -> pd.DataFrame:
    """Tabulate `entries`, and mark unlabeled and duplicate images with an error.

    Args:
        entries: The images of a `Layout`. Those of the test split get the role "test".
        previous: The valid rows of the last index. Of two duplicates, the one in it is kept.

    Returns:
        `COLUMNS`, `error` and `is_redundant`, which marks a duplicate within one class or in the
        test split. Such an image is dropped, but does not count as rejected.
    """
    rows = [
        (file, TEST_ROLE if split == "test" else role, label, digest, error or _check_label(label))
        for file, role, label, digest, error, _, split, *_ in entries
    ]
    index = pd.DataFrame(rows, columns=[*COLUMNS, "error"], dtype="str").assign(is_redundant=False)
    readable = index[index["error"].isna()]
    duplicates = readable[readable.duplicated("digest", keep=False)]
    if previous is not None:
        known = previous[previous["digest"].isin(duplicates["digest"])]
        priority = 2 * _is_in(duplicates, known, "label") + _is_in(duplicates, known, "file")
        duplicates = duplicates.loc[priority.sort_values(ascending=False, kind="stable").index]
    # A copy of a training image is no test image.
    duplicates = duplicates.sort_values("role", key=lambda roles: roles == TEST_ROLE, kind="stable")
    first = duplicates.groupby("digest")[["file", "role", "label"]].transform("first")
    copies = duplicates.index[duplicates.duplicated("digest")]
    index.loc[copies, "error"] = SAME_BYTES_PREFIX + first.loc[copies, "file"]
    is_same_class = (first[["role", "label"]] == duplicates[["role", "label"]]).all(axis="columns")
    is_redundant = is_same_class | (duplicates["role"] == TEST_ROLE)
    index.loc[copies, "is_redundant"] = is_redundant.loc[copies]
    return index


def filter_valid_images(index: pd.DataFrame) -> pd.DataFrame:
    """Return `COLUMNS` of the rows of `index` that have no error."""
    return index.loc[index["error"].isna(), COLUMNS]


def get_file_names(images: pd.DataFrame) -> dict[str, str]:
    """Return the `file` of each of the valid `images`, by its digest."""
    return dict(zip(images["digest"].tolist(), images["file"].tolist(), strict=True))


def add_ingestion_order(index: pd.DataFrame, previous: pd.DataFrame | None) -> pd.DataFrame:
    """Return the valid rows of `index` with two stored columns, which continue `previous`.

    `arrival` numbers the ingestion batch that first had the image, and `place` is the sort key of
    its class. They are the only state that is kept of earlier data, and no setting changes them.
    """
    images = filter_valid_images(index).sort_values(["role", "label", "file"], ignore_index=True)
    previous = images.iloc[:0].assign(arrival=0, place=0) if previous is None else previous
    batches = dict(zip(previous["digest"], previous["arrival"], strict=True))
    next_batch = max(batches.values(), default=-1) + 1
    positions = dict(zip(_get_class_keys(previous), previous["place"], strict=True))
    for old_label, new_label in find_renamed_classes(previous, images).items():
        if (old_label, False) in positions:
            positions[new_label, False] = positions[old_label, False]
    counter, keys = count(max(positions.values(), default=-1) + 1), _get_class_keys(images)
    positions |= {key: next(counter) for key in dict.fromkeys(keys) if key not in positions}
    arrivals = [batches.get(digest, next_batch) for digest in images["digest"]]
    return images.assign(arrival=arrivals, place=[positions[key] for key in keys])


def find_renamed_classes(before: pd.DataFrame, after: pd.DataFrame) -> dict[str, str]:
    """Map each label that is only in `before` to the new label that has most of its images."""
    removed = before.loc[~before["label"].isin(after["label"].unique()), ["digest", "label"]]
    added = after.loc[~after["label"].isin(before["label"].unique()), ["digest", "label"]]
    moves = removed.merge(added, on="digest")[["label_x", "label_y"]].value_counts().reset_index()
    moves = moves.drop_duplicates("label_x").drop_duplicates("label_y")
    return dict(zip(moves["label_x"], moves["label_y"], strict=True))


def translate_labels(before: pd.DataFrame, after: pd.DataFrame) -> "pd.Series[str]":
    """Return the labels of `before`, with each renamed class under its name in `after`."""
    new_labels = before["label"].map(find_renamed_classes(before, after)).astype("str")
    return new_labels.fillna(before["label"])


def get_rejected_files(index: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the path and the reason for each unused file, and each class that is left empty."""
    rejected = index[index["error"].notna()]
    emptied = rejected[~rejected["label"].isin([*filter_valid_images(index)["label"].unique(), ""])]
    return [*zip(rejected["file"], rejected["error"], strict=True)] + [
        (file.rpartition("/")[0], f"class {label} has no valid image")
        for file, label in emptied.drop_duplicates("label")[["file", "label"]].to_numpy()
    ]


def _check_label(label: str) -> str | None:
    return None if label else "not in a class directory"


def _get_class_keys(images: pd.DataFrame) -> list[tuple[str, bool]]:
    """A val class is not served, so it moves to the end of the order if its role changes."""
    return list(zip(images["label"], images["role"] == "val", strict=True))


def _is_in(rows: pd.DataFrame, previous: pd.DataFrame, column: str) -> "pd.Series[bool]":
    return (rows["digest"] + rows[column]).isin(previous["digest"] + previous[column])

"""Compare the classes of two dataset indexes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from hffsl.data.file_types import TEST_ROLE
from hffsl.data.index import find_renamed_classes
from hffsl.utils.text import format_count


class ClassChange(NamedTuple):
    """A change to the class `label`. `kind` is new, renamed, moved, changed or deleted."""

    label: str
    kind: str
    detail: str


def diff_dataset_indexes(before: pd.DataFrame | None, after: pd.DataFrame) -> list[ClassChange]:
    """Return a change for each class that differs between `before` (None if empty) and `after`."""
    before = after.iloc[:0] if before is None else before
    renames = find_renamed_classes(before, after)
    old_labels = {new: old for old, new in renames.items()}
    old_classes, new_classes = _group_by_class(before), _group_by_class(after)
    changes = []
    for label, (role, digests) in new_classes.items():
        if label in old_labels:
            changes.append(ClassChange(label, "renamed", f"from {old_labels[label]}"))
        elif label not in old_classes:
            changes.append(ClassChange(label, "new", format_count(len(digests), "image")))
        elif role != (old_role := old_classes[label][0]):
            changes.append(ClassChange(label, "moved", f"from {old_role}/ to {role}/"))
        elif digests != (old_digests := old_classes[label][1]):
            added, removed = digests - old_digests, old_digests - digests
            detail = f"{format_count(len(added), 'image')} added, {len(removed):,} removed"
            changes.append(ClassChange(label, "changed", detail))
    deleted = (label for label in old_classes if label not in new_classes and label not in renames)
    return changes + [ClassChange(label, "deleted", "") for label in deleted]


def group_changes(changes: Iterable[ClassChange]) -> dict[str, list[str]]:
    """Return each label and its detail, by the count of its kind, such as "2 new classes"."""
    names_by_kind = defaultdict(list)
    for label, kind, detail in changes:
        names_by_kind[kind].append(f"{label} ({detail})" if detail else label)
    return {format_count(len(x), f"{kind} class"): x for kind, x in names_by_kind.items()}


def summarize_changes(changes: list[ClassChange]) -> str:
    """Return the number of `changes` of each kind, such as "2 new classes, 1 moved class"."""
    return ", ".join(group_changes(changes)) or "no change in the classes"


def _group_by_class(dataset_index: pd.DataFrame) -> dict[str, tuple[str, set[str]]]:
    """Return the role and the image digests of each label."""
    classes: dict[str, tuple[str, set[str]]] = {}
    for label, role, digest in dataset_index[["label", "role", "digest"]].to_numpy().tolist():
        if role != TEST_ROLE:
            classes.setdefault(label, (role, set()))[1].add(digest)
    return classes

"""Directories such as train/, valid/ and test/, which are splits and no part of a class name."""

import re
from collections import Counter
from collections.abc import Iterator

from hffsl.data.annotations.directory_tree import (
    Parts,
    Tree,
    build_tree,
    find_ancestor,
    get_directory,
    is_only_directory,
)
from hffsl.data.entries import Entry
from hffsl.data.file_types import find_split_word, parse_split

UNLABELED_NAME = re.compile(r"(?i)(.*[ _-])?(pred|predict(ions?)?|inference|unlabell?ed)")
WRAPPER_NAMES = ("images", "imgs", "data")


def confirm_split_archives(entries: list[Entry]) -> list[Entry]:
    """Unset the split that an archive's name gives, if no other archive or class agrees with it."""
    splits = {entry.split for entry in entries} - {""}
    if not splits or ("train" in splits and len(splits) > 1):
        return entries
    # Entire labels, since unrelated classes often share their last name, as in Greek/character01.
    labels = {entry.label.casefold() for entry in entries if entry.split}
    others = {entry.label.casefold() for entry in entries if not entry.split} - {""}
    if "train" in splits or 2 * len(labels & others) > len(labels):
        return entries
    return [entry._replace(split="") for entry in entries]


def apply_split_directories(entries: list[Entry]) -> list[Entry]:
    """Move the name of each split directory from the labels below it to `split`."""
    tree = build_tree(entries)
    name_counts = Counter(name.casefold() for names in tree.values() for name in names)
    roots = (path for path in tree if len(path) == 1)
    splits = dict(item for root in roots for item in _find_splits(tree, root, name_counts))
    if not splits:
        return entries
    # A single parent only wraps the dataset. Several are part of the names, as in cat/train/.
    has_prefixes = len({path[1:-1] for path, split in splits.items() if split == "train"}) > 1

    def relabel_entry(entry: Entry) -> Entry:
        if not (path := find_ancestor(parts := get_directory(entry), splits)):
            return entry
        name, depth = path[-1], len(path)
        while depth < len(parts) and _is_wrapper(tree[parts[:depth]], name):
            depth += 1
        role = "val" if name.lower() == "val" and entry.role == "novel" else entry.role
        label = "/".join((path[1:-1] if has_prefixes else ()) + parts[depth:])
        return entry._replace(role=role, label=label, split=splits[path])

    return [*map(relabel_entry, entries)]


def _find_splits(
    tree: Tree, parent: Parts, name_counts: Counter[str], is_split_by_class: bool = False
) -> Iterator[tuple[Parts, str]]:
    """Yield each outermost split directory below `parent`, with its split.

    Args:
        tree: The dataset's directories.
        parent: A directory in `tree`.
        name_counts: The number of directories with each case-folded name.
        is_split_by_class: Whether a sibling of `parent` has only split directories.
    """
    names, splits = tree[parent], _select_splits(tree, parent, name_counts)
    if is_split_by_class and all(map(parse_split, names)):
        splits = {name: parse_split(name) for name in names}
    nested = [name for name in names - splits.keys() if (*parent, name) in tree]
    child_splits = ({*map(parse_split, tree[*parent, name])} for name in nested)
    has_split_child = any("train" in x and len(x) > 1 and "" not in x for x in child_splits)
    yield from (((*parent, name), split) for name, split in splits.items())
    for name in nested:
        yield from _find_splits(tree, (*parent, name), name_counts, has_split_child)


def _select_splits(tree: Tree, parent: Parts, name_counts: Counter[str]) -> dict[str, str]:
    """Distinguish the splits in `parent` from classes with such a name, as train/ beside car/."""
    names = tree[parent]
    if not (words := {name: word for name in names if (word := find_split_word(name))}):
        return {}
    exact = {name: word for name, word in words.items() if parse_split(name)}
    nested = {name for name in names if (*parent, name) in tree}

    def repeats_classes(name: str) -> bool:
        children = tree.get((*parent, name), set())
        return 2 * sum(name_counts[child.casefold()] > 1 for child in children) > len(children)

    # With an exact name, a test/ needs no train/ beside it. With any other, cats-test/ does.
    repeating = {name for name, word in words.items() if word != "train" and repeats_classes(name)}
    train_names = {name for name in nested if words.get(name) == "train"}
    if train_names and (repeating or (train_names & exact.keys() and len({*exact.values()}) > 1)):
        return words | dict.fromkeys(filter(UNLABELED_NAME.fullmatch, names), "test")
    prefixes = {
        name.rpartition("_")[0] for name in exact if not parse_split(name.partition("_")[0])
    }
    is_only_splits = exact.keys() == names and len(prefixes) < 2  # Not toy_train/ and flu_test/.
    if is_only_splits and "train" in exact.values() and len({*exact.values()}) > 1:
        return exact
    # Classes may be added beside a train/, whereas car/sedan/ shows a hierarchy.
    if nested <= words.keys() and is_only_directory(tree, parent):
        repeating |= {name for name in train_names if name.lower().startswith("train")}
    return {name: exact[name] for name in repeating & exact.keys()}


def _is_wrapper(names: set[str], split_name: str) -> bool:
    """Return whether the only subdirectory is as in train/train/ or train/images/."""
    return len(names) == 1 and next(iter(names)).lower() in (split_name.lower(), *WRAPPER_NAMES)

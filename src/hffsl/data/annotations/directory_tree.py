"""The directories that the labels of a dataset's entries describe."""

from collections.abc import Container, Iterable

from hffsl.data.entries import Entry
from hffsl.data.file_types import ROLES

type Parts = tuple[str, ...]
type Tree = dict[Parts, set[str]]
"""The names of the subdirectories of each directory that has any."""


def get_directory(entry: Entry) -> Parts:
    """Return the role directory of `entry`, or "" if it is in none, and the parts of its label."""
    top_directory = entry.file.partition("/")[2].partition("/")[0].strip().lower()
    has_role = entry.role != "novel" or top_directory.partition(".")[0] in ROLES
    return entry.role if has_role else "", *filter(None, entry.label.split("/"))


def build_tree(entries: Iterable[Entry]) -> Tree:
    """Return the tree of the directories that have images. Each role directory is a root."""
    tree: Tree = {}
    for parts in {get_directory(entry) for entry in entries if entry.annotation_text is None}:
        for depth in range(1, len(parts)):
            tree.setdefault(parts[:depth], set()).add(parts[depth])
    return tree


def find_ancestor(parts: Parts, directories: Container[Parts]) -> Parts | None:
    """Return the shortest prefix of `parts` that is one of `directories`."""
    return next((parts[:n] for n in range(1, len(parts) + 1) if parts[:n] in directories), None)


def is_only_directory(tree: Tree, path: Parts) -> bool:
    """Return whether neither `path` nor any directory above it has a sibling."""
    return all(len(tree[path[:depth]]) == 1 for depth in range(1, len(path)))

"""Role directories below the dataset root, and classes that have the name of a role."""

import re
from collections import Counter

from hffsl.data.annotations.directory_tree import (
    Parts,
    Tree,
    build_tree,
    find_ancestor,
    get_directory,
    is_only_directory,
)
from hffsl.data.discovery import parse_role_and_label
from hffsl.data.entries import Entry
from hffsl.data.file_types import ROLES
from hffsl.errors import HffslError

DATASET_NAME = re.compile(r"(?i)data(set)?s?|exports?|images|photos")


def apply_nested_roles(entries: list[Entry]) -> list[Entry]:
    """Read dataset/base/a as base/a, if dataset/ only wraps a dataset that has role directories."""
    tree = build_tree(entries)
    if not (wrappers := {path for path in tree if _is_wrapper(tree, path)}):
        return entries

    def relabel_entry(entry: Entry) -> Entry:
        if not (wrapper := find_ancestor(parts := get_directory(entry), wrappers)):
            return entry
        role, label = parse_role_and_label(parts[len(wrapper) :])
        return entry._replace(role=role, label=label)

    return [*map(relabel_entry, entries)]


def check_reserved_names(images: list[Entry]) -> None:
    """Raise if a role directory has images and no class, unless it has only one stray image."""
    counts = Counter(_get_top_directory(x) for x in images if not (x.label or x.error))
    labeled = {_get_top_directory(image) for image in images if counts and image.label}
    for directory in sorted(counts.keys() - labeled):
        root, _, name = directory.partition("/")
        name = name.partition(".")[0].strip()
        if name.lower() in ROLES and (counts[directory] > 1 or name not in ROLES):
            cause = f"{name!r} is a reserved directory name, which gives a role and not a class"
            hint = f"move the images to {root}/novel/{name}/ or another class"
            raise HffslError(f"{directory} has images but no class directory: {cause}; {hint}")


def _is_wrapper(tree: Tree, path: Parts) -> bool:
    """A class such as makeup/base/liquid has neither a second role nor a dataset's name."""
    if path[0] or len(path) < 2:
        return False
    roles = {name.lower() for name in tree[path] if (*path, name) in tree}.intersection(ROLES)
    is_named = DATASET_NAME.fullmatch(path[-1]) or is_only_directory(tree, path)
    return len(roles) > 1 or bool(roles - {"val"} and is_named)


def _get_top_directory(image: Entry) -> str:
    """The first component of a file's path is the dataset root. An archive is no directory."""
    root, *names = image.file.split("/")[:-1]
    return "/".join([root, *([name for name in names if name.lower() in ROLES] or names)[:1]])

"""Annotation masks, which are images with the file names of the images that they annotate."""

import re
from collections import defaultdict
from collections.abc import Iterator

from hffsl.data.entries import Entry
from hffsl.data.file_types import IMAGE_DIRECTORY_NAME

MASK_WORD = r"masks?|annotations?|labels?|trimaps?|seg(mentations?)?|gt|ground[ _-]?truths?"
MASK_DIRECTORY = re.compile(rf"(?i)([a-z]+[ _-])?({MASK_WORD})|.+ GT|Segmentation(Class|Object)")
MASK_SUFFIX = re.compile(rf"(?i)[ ._-]({MASK_WORD})([ _-]?\d+)?$")
CAUSE = "annotation mask"


def apply_masks(entries: list[Entry]) -> list[Entry]:
    """Ignore the files of mask directories, and each NAME_mask.png beside an image NAME."""
    images = [entry for entry in entries if entry.annotation_text is None]
    labels = {image.label for image in images}
    directories = {label: path for label in labels for path in _find_paths(label, MASK_DIRECTORY)}
    paths = {_remove_suffix(image.file) for image in images if image.label not in directories}
    mask_files = {x for x in paths if MASK_SUFFIX.search(x) and MASK_SUFFIX.sub("", x) in paths}
    if not (directories or mask_files):
        return entries

    image_paths = {label: x for label in labels for x in _find_paths(label, IMAGE_DIRECTORY_NAME)}
    image_parents = labels | set(map(_get_parent, image_paths.values()))
    masks = _confirm_mask_directories(images, directories, image_parents)
    mask_parents = set(map(_get_parent, masks))

    def relabel_entry(entry: Entry) -> Entry:
        if directories.get(entry.label) in masks or _remove_suffix(entry.file) in mask_files:
            return entry._replace(ignored=CAUSE) if entry.annotation_text is None else entry
        # images/ beside masks/ is no part of a class name.
        if (path := image_paths.get(entry.label)) and _get_parent(path) in mask_parents:
            return entry._replace(label=(_get_parent(path) + entry.label[len(path) :]).lstrip("/"))
        return entry

    return [*map(relabel_entry, entries)]


def _confirm_mask_directories(
    images: list[Entry], directories: dict[str, str], image_parents: set[str]
) -> set[str]:
    """Return those of the values of `directories` in which most files annotate an image.

    Classes often number their files alike, so masks/1.png annotates 1.jpg or images/1.jpg, but not
    helmets/1.jpg. Another name must be unique, or recur in a directory of the same name.
    """
    labels_by_stem, flags = defaultdict(set), defaultdict(list)
    for image in images:
        if image.label not in directories:
            labels_by_stem[_get_stem(image)].add(_get_name(image.label))
    has_several_classes = len(set().union(*labels_by_stem.values())) > 1
    for image in images:
        if path := directories.get(image.label):
            names = labels_by_stem.get(_get_stem(image), set())
            is_unique = len(names) == 1 and has_several_classes
            is_mirrored = MASK_SUFFIX.sub("", _get_name(image.label)) in names
            is_adjacent = bool(names) and _get_parent(path) in image_parents
            flags[path].append(is_unique or is_mirrored or is_adjacent)
    return {path for path, values in flags.items() if 2 * sum(values) > len(values)}


def _get_stem(image: Entry) -> str:
    return MASK_SUFFIX.sub("", _remove_suffix(_get_name(image.file)))


def _get_name(path: str) -> str:
    return path.rpartition("/")[2]


def _find_paths(label: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """Yield each prefix of `label` whose last directory matches `pattern`, the shortest last."""
    while label:
        if pattern.fullmatch(_get_name(label)):
            yield label
        label = _get_parent(label)


def _get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def _remove_suffix(path: str) -> str:
    return path.rpartition(".")[0] or path

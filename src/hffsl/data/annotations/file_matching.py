"""Finds the image that a cell of a label file names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from posixpath import dirname, join, normpath

from hffsl.data.annotations.label_studio import get_original_path
from hffsl.data.file_types import find_split_word, parse_split

# More matches than this are not narrowed down, which keeps the time linear.
MAX_CANDIDATES = 100
IMAGE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{2,3}$")
LEADING_ZEROS = re.compile(r"(?<![^/])0+(?=\d+$)")


class FileMatcher:
    """Matches names against the paths `files`."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = {normpath(unicodedata.normalize("NFC", file)): file for file in files}

    def match_exactly(self, name: str, label_file: str) -> str | None:
        """Return the file at the path `name`, relative to the directory of `label_file`."""
        path = normpath(join(dirname(label_file), name.replace("\\", "/")))
        return self._files.get(unicodedata.normalize("NFC", path))

    def match_loosely(self, name: str, label_file: str) -> list[str]:
        """Return the files that share the longest path suffix with `name`.

        Letter case is ignored. If necessary, so are the extension, the form of a URL, and the
        leading zeros that a spreadsheet drops.
        """
        name = name.replace("\\", "/")
        for path in (join(dirname(label_file), name), get_original_path(name)):
            path = unicodedata.normalize("NFC", normpath(path)).lower()
            stems = (_simplify_stem(path), _simplify_stem(IMAGE_SUFFIX.sub("", path)))
            keys = [*_list_suffixes(path), *(f"{x}*" for s in stems for x in _list_suffixes(s))]
            if files := next(filter(None, map(self._files_by_suffix.get, keys)), None):
                return _select_nearest(files, label_file) if len(files) <= MAX_CANDIDATES else files
        return []

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[str]]:
        """A key that ends in "*" is a simplified path without its extension."""
        files = defaultdict(list)
        for path, file in self._files.items():
            stem = _simplify_stem(IMAGE_SUFFIX.sub("", path.lower()))
            for key in (*_list_suffixes(path.lower()), *_list_suffixes(f"{stem}*")):
                files[key].append(file)
        return files


def _simplify_stem(stem: str) -> str:
    """Upload tools replace spaces with underscores."""
    return LEADING_ZEROS.sub("", stem).replace(" ", "_")


def _list_suffixes(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _select_nearest(files: list[str], label_file: str) -> list[str]:
    """Prefer the files below `label_file`, and for train.csv those below train/."""
    files = [file for file in files if file.startswith(f"{dirname(label_file)}/")] or files
    split = find_split_word(label_file.rpartition("/")[2])
    return [x for x in files if split and split in map(parse_split, re.split("[/.]", x))] or files

"""Archives of bare images in a directory: each is a class, or a batch of that directory's class."""

import re
from collections import defaultdict
from posixpath import basename, dirname

from hffsl.data.entries import Entry
from hffsl.data.file_types import parse_split

BATCH_WORD = r"batch|part|set|archive|export|upload|new|more|extra|files|images?|photos?|pictures?"
DATE_OR_COUNT = re.compile(r"\d{1,2}|(19|20)\d\d([ ._-]?[01]\d[\W\d_T]*)?")


def apply_class_archives(entries: list[Entry]) -> list[Entry]:
    """Make Fruit/Apple.zip the class Fruit/Apple, if Fruit/ has other classes and no images."""
    if not any(entry.archive_stem for entry in entries):
        return entries
    children: defaultdict[str, set[str]] = defaultdict(set)
    images = [entry for entry in entries if entry.annotation_text is None]
    loose_labels = {entry.label for entry in images if not entry.archive_stem}
    for label in loose_labels:
        children[dirname(label)].add(basename(label))
    for label, stem in {(entry.label, entry.archive_stem) for entry in images}:
        if stem and not _is_batch_name(stem, basename(label)):
            children[label].add(stem)

    def relabel_entry(entry: Entry) -> Entry:
        siblings = children[entry.label]
        if entry.archive_stem in siblings and len(siblings) > 1 and entry.label not in loose_labels:
            return entry._replace(label=f"{entry.label}/{entry.archive_stem}")
        return entry

    return [*map(relabel_entry, entries)]


def _is_batch_name(stem: str, directory_name: str) -> bool:
    pattern = rf"(?i)(({BATCH_WORD}|{re.escape(directory_name)})[\W\d_]*){{1,3}}"
    return bool(re.fullmatch(pattern, stem) or DATE_OR_COUNT.fullmatch(stem) or parse_split(stem))

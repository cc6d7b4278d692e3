"""ImageNet64: a batch has 1-based integer labels, which map_clsloc.txt maps to wnids."""

import re

from hffsl.data.entries import Entry
from hffsl.data.file_types import CLASS_MAP
from hffsl.data.npz import BATCH_NAME
from hffsl.data.wordnet import is_wnid
from hffsl.errors import HffslError

REPOSITORY_URL = "https://raw.githubusercontent.com/PatrykChrabaszcz/Imagenet32_Scripts/master"
CLASS_MAP_URL = f"{REPOSITORY_URL}/{CLASS_MAP}"
BATCH_IMAGE = re.compile(rf"(.*/{BATCH_NAME.pattern})/[0-9]+")


def apply_imagenet64(entries: list[Entry]) -> list[Entry]:
    """Return `entries` with the integer label of each batch image replaced by its wnid."""
    first_match = next(filter(None, (BATCH_IMAGE.fullmatch(entry.file) for entry in entries)), None)
    if first_match is None:
        return entries
    class_map = next((entry for entry in entries if entry.base_name == CLASS_MAP), None)
    if class_map is None:
        hint = f"put {CLASS_MAP} in the same directory, from {CLASS_MAP_URL}"
        raise HffslError(f"{first_match[1]}: the class names are missing; {hint}")
    wnids = parse_class_map(class_map.file, class_map.annotation_text or "")

    def relabel_entry(entry: Entry) -> Entry:
        if not (match := BATCH_IMAGE.fullmatch(entry.file)):
            return entry
        if entry.label not in wnids:
            cause = f"label {entry.label} is not in {class_map.file}, whose labels start at 1"
            raise HffslError(f"{match[1]}: {cause}")
        # A val/ directory that contains val_data.npz is not intended as a role directory.
        role = "novel" if entry.role == "val" else entry.role
        return entry._replace(role=role, label=wnids[entry.label])

    return [*map(relabel_entry, entries)]


def parse_class_map(name: str, text: str) -> dict[str, str]:
    """Return the wnid of each integer label in `text`. Error messages quote `name`."""
    wnids: dict[str, str] = {}
    for line_number, line in enumerate(text.splitlines(), start=1):
        match line.split():
            case [wnid, label, *_] if is_wnid(wnid) and label.isdecimal():
                if wnids.setdefault(str(int(label)), wnid) != wnid:
                    raise HffslError(f"{name}, line {line_number}: duplicate label {label}")
            case [_, *_]:
                raise HffslError(f"{name}, line {line_number}: expected `wnid label name`")
    return wnids

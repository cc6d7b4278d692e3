"""label-corrections.json, which relabels or removes images without a change to their files."""

import json
from typing import NamedTuple

from hffsl.data.entries import Entry
from hffsl.data.file_types import clean_name
from hffsl.errors import HffslError, wrap_errors
from hffsl.utils.hashing import compute_digest

CORRECTIONS_FILE = "label-corrections.json"
REMOVED_CAUSE = f"removed by {CORRECTIONS_FILE}"
# That of an entry from a listing of names only.
UNREAD_DIGEST = compute_digest([])


class Correction(NamedTuple):
    """The field names are stored. The key is the image's path, relative to the file's directory."""

    label: str | None
    """None removes the image."""
    digest: str = ""
    """It finds the image under a new path, and excludes another image at the old one."""


def split_corrections(entries: list[Entry]) -> tuple[list[Entry], dict[str, Correction]]:
    """Return `entries` without the corrections files, and their corrections by `Entry.file`."""
    others, corrections = [], dict[str, Correction]()
    for entry in entries:
        if entry.annotation_text is not None and entry.base_name == CORRECTIONS_FILE:
            directory = entry.file.rpartition("/")[0]
            corrections |= {f"{directory}/{k}": v for k, v in _parse_corrections(entry).items()}
        else:
            others.append(entry)
    return others, corrections


def apply_corrections(entries: list[Entry], corrections: dict[str, Correction]) -> list[Entry]:
    """Return `entries` with the labels of `corrections`, and the roles of those classes."""
    if not corrections:
        return entries
    by_file = {
        entry.file: match
        for entry in entries
        if (match := corrections.get(entry.file))
        and (not match.digest or entry.digest in (match.digest, UNREAD_DIGEST))
    }
    by_digest = {x.digest: x for file, x in corrections.items() if x.digest and file not in by_file}
    matches = [by_file.get(entry.file) or by_digest.get(entry.digest) for entry in entries]
    is_training = (
        not match and x.split in ("", "train") for x, match in zip(entries, matches, strict=True)
    )
    roles = {x.label: x.role for x, flag in zip(entries, is_training, strict=True) if flag}

    def correct_entry(entry: Entry, correction: Correction | None) -> Entry:
        if correction is None or entry.annotation_text is not None:
            return entry
        if correction.label is None:
            return entry._replace(ignored=REMOVED_CAUSE)
        return entry._replace(
            label=correction.label, role=roles.setdefault(correction.label, entry.role)
        )

    return [*map(correct_entry, entries, matches)]


def _parse_corrections(entry: Entry) -> dict[str, Correction]:
    expected = 'an object such as {"a.zip/1.jpg": {"label": "cup"}}, where a null label removes'
    with wrap_errors(f"{entry.file} should be {expected}", ValueError, TypeError, AttributeError):
        rows = {k: Correction(**v) for k, v in json.loads(entry.annotation_text or "").items()}
        rows = {k: x._replace(label=x.label and clean_name(x.label)) for k, x in rows.items()}
    if file := next((file for file, row in rows.items() if row.label in ("", 0, [], {})), None):
        raise HffslError(f"{entry.file}: the label of {file} is empty; null removes an image")
    return rows

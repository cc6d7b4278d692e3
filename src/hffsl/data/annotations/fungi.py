"""FGVCx Fungi 2018: train.json and val.json assign a species to each image, in COCO format."""

import json
import re
import unicodedata
from posixpath import dirname, join

from hffsl.data.entries import Entry
from hffsl.data.file_types import COCO_ANNOTATIONS
from hffsl.errors import HffslError

type PathParts = tuple[str, ...]

TEST_ARCHIVE = "/fungi_test"
SPECIES_DIRECTORY = re.compile(r'"images\\?/[0-9]+_')


def apply_fungi(entries: list[Entry]) -> list[Entry]:
    """Return `entries` with species labels, and an error entry for each missing annotated image.

    The unlabeled test images are ignored. Without Fungi annotations, `entries` is unchanged.
    """
    annotations = [*filter(is_fungi_annotation, entries)]
    if not annotations:
        return entries
    records = _read_records(annotations)
    files = (entry.file for entry in entries if entry.annotation_text is None)
    keys = {file: key for file in files if (key := _find_key(file, records))}
    if not keys:
        hint = "put images/, or its archive, in the same directory"
        raise HffslError(f"{annotations[0].file}: none of the annotated images exists; {hint}")

    has_all_annotations = {entry.base_name for entry in annotations} == set(COCO_ANNOTATIONS)
    class_directories = set(map(dirname, keys))
    image_roots = {root for root in map(dirname, class_directories) if root.endswith("/images")}
    test_directories = {f"{dirname(root)}/test" for root in image_roots}
    results = []
    for entry in entries:
        directory = dirname(entry.file)
        is_fungi_directory = directory in class_directories or dirname(directory) in image_roots
        if entry.file in keys:
            record = records[keys[entry.file]]
            results.append(entry._replace(label=record.label, error=entry.error or record.error))
        elif entry.annotation_text is None and is_fungi_directory:
            # If one annotation file is absent, its images are omitted without an error.
            if has_all_annotations:
                results.append(entry._replace(label="", error="not in train.json or val.json"))
        elif directory in test_directories or TEST_ARCHIVE in directory:
            results.append(entry._replace(ignored="unlabeled test image"))
        elif entry not in annotations:
            results.append(entry)

    found_keys = set(keys.values())
    missing = (record for key, record in records.items() if key not in found_keys)
    return results + [record._replace(error="no such image, but annotated") for record in missing]


def is_fungi_annotation(entry: Entry) -> bool:
    """Return whether `entry` is a train.json or val.json that has Fungi's image paths.

    The paths are checked because unrelated files often have these names.
    """
    text = entry.annotation_text or ""
    return entry.base_name in COCO_ANNOTATIONS and SPECIES_DIRECTORY.search(text) is not None


def _read_records(annotations: list[Entry]) -> dict[PathParts, Entry]:
    """Return an entry for each annotated image, keyed by its path relative to images/."""
    labels_by_id: dict[object, str] = {}
    records: dict[PathParts, Entry] = {}
    for annotation in annotations:
        for file, label in _parse_coco(annotation, labels_by_id):
            parts = _split_path(file)
            key = parts[1:] if parts[0] == "images" else parts
            path = join(dirname(annotation.file), file)
            record = records.setdefault(key, Entry(path, annotation.role, label, ""))
            if record.label != label:
                error = f"annotated as both {record.label} and {label}"
                records[key] = record._replace(error=error)
    return records


def _parse_coco(annotation: Entry, labels_by_id: dict[object, str]) -> list[tuple[str, str]]:
    """Return the file and the label of each image, and add new categories to `labels_by_id`."""
    try:
        content = json.loads(annotation.annotation_text or "")
        for category in content["categories"]:
            # The label includes the category ID, because two species names occur twice. The number
            # in a directory name is not that ID.
            name = unicodedata.normalize("NFC", " ".join(category["name"].split()))
            labels_by_id.setdefault(category["id"], f"{name} ({category['id']})")
        files = {image["id"]: str(image["file_name"]) for image in content["images"]}
        rows = content["annotations"]
        return [(files[row["image_id"]], labels_by_id[row["category_id"]]) for row in rows]
    except json.JSONDecodeError as error:
        raise HffslError(f"{annotation.file}: corrupt or truncated JSON ({error})") from error
    except KeyError as error:
        raise HffslError(f"{annotation.file}: missing key or ID {error}") from error
    except (TypeError, AttributeError) as error:
        cause = "expected COCO format, with lists of images, categories and annotations"
        raise HffslError(f"{annotation.file}: {cause}") from error


def _split_path(path: str) -> PathParts:
    """Strip the trailing spaces and dots of each component, as some systems do on extraction."""
    return tuple(part.strip().rstrip(".") for part in unicodedata.normalize("NFC", path).split("/"))


def _find_key(path: str, records: dict[PathParts, Entry]) -> PathParts | None:
    """Return the longest suffix of `path` that is a key of `records`."""
    parts = _split_path(path)
    return next((parts[start:] for start in range(len(parts)) if parts[start:] in records), None)

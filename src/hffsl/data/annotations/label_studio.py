"""Label Studio's exports of image classification: JSON, JSON-MIN and CSV."""

import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")


def flatten_task(record: dict[str, Any]) -> dict[str, Any]:
    """Return a task of the full JSON export as a record with `label`. Others are unchanged."""
    if not (isinstance(record.get("data"), dict) and "annotations" in record):
        return record
    annotations = (item for item in record["annotations"] if not item.get("was_cancelled"))
    values = (result.get("value", {}) for item in annotations for result in item["result"])
    labels = [label for value in values for label in value.get("choices", [])]
    files = [x for x in record["data"].values() if isinstance(x, str)]
    return {"image": next(iter(files), ""), **record["data"], "label": labels}


def parse_choices(cell: str) -> list[str]:
    """Return the labels in `cell`, which is one label, a JSON list, or {"choices": [...]}."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, KeyError, RecursionError):
            value = json.loads(cell)
            return [str(label).strip() for label in (value["choices"] if cell[0] == "{" else value)]
    return [cell]


def get_original_path(url: str) -> str:
    """Return the path in `url`, without the prefix that Label Studio gives an uploaded file."""
    path = url.partition("?d=")[2] or url.partition("?")[0]
    return UPLOAD_PREFIX.sub("", f"/{unquote(path)}")

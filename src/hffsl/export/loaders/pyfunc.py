"""The MLflow pyfunc loader. A registered or exported model bundles a copy of it."""

from base64 import b64decode
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hffsl.inference.classifier import Classifier
from hffsl.inference.results import DEFAULT_TOP
from hffsl.utils.environment import apply_environment_defaults

COLUMNS = ["label", "score", "known", "top", "error"]


@dataclass(frozen=True)
class Pyfunc:
    """Adapts `model` to MLflow's pyfunc interface."""

    model: Classifier

    def predict(self, images: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return a row of `COLUMNS` for each encoded image in `images["image"]`.

        `params["top"]` is the number of classes to list. An unreadable image has only `error`.
        """
        contents = map(_decode_cell, images["image"])
        batches = self.model.predict_batches(contents, (params or {}).get("top", DEFAULT_TOP))
        # None instead of NaN, which is not JSON.
        cells = [[row.get(column) for column in COLUMNS] for batch in batches for row in batch]
        return pd.DataFrame(cells, images.index, COLUMNS, dtype=object)


def _decode_cell(cell: object) -> bytes:
    """Return the bytes in `cell`, decoded if they are base64. Text is never treated as a path.

    MLflow itself decodes base64 for only some request formats.
    """
    content = cell.encode() if isinstance(cell, str) else cell
    if not isinstance(content, bytes | bytearray):
        return b""
    try:
        return b64decode(content.replace(b"\n", b""), validate=True)
    except ValueError:
        return bytes(content)


def _load_pyfunc(directory: str) -> Pyfunc:
    """Load the model in `directory`. MLflow requires this function name."""
    apply_environment_defaults()
    return Pyfunc(Classifier.load(Path(directory)))

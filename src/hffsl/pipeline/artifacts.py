"""Reads and writes the tables that the stages exchange."""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from hffsl.config.schema import Params
from hffsl.data.discovery import FALLBACK_ZIP_ENCODING
from hffsl.data.image_cache import ImageCache
from hffsl.data.index import get_file_names
from hffsl.data.split import Dataset
from hffsl.imaging.decode import Preprocessing
from hffsl.utils.files import write_atomic
from hffsl.utils.text import escape_formulas
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import find_versioned_sources


def open_dataset(
    workspace: Workspace, samples: pd.DataFrame | None = None, index: pd.DataFrame | None = None
) -> Dataset:
    """Return the dataset of `samples`, by default the stored split, with the workspace's caches.

    It has the file names of any dataset `index`.
    """
    samples = pd.read_parquet(workspace.split) if samples is None else samples
    find_sources = partial(find_versioned_sources, workspace, FALLBACK_ZIP_ENCODING)
    return Dataset(
        samples, workspace.cache, find_sources, {} if index is None else get_file_names(index)
    )


def open_images(workspace: Workspace, params: Params) -> ImageCache:
    """Return the cache of the workspace's images, decoded as `params.image` says."""
    preprocessing = Preprocessing(**params.image.model_dump())
    find_sources = partial(find_versioned_sources, workspace, params.validation.zip_encoding)
    return ImageCache(workspace.cache, preprocessing, find_sources)


def read_optional_table(file: Path) -> pd.DataFrame | None:
    """Return the table in the Parquet `file`, or None if the file does not exist."""
    return pd.read_parquet(file) if file.exists() else None


def write_table(table: pd.DataFrame, file: Path) -> None:
    """Write `table` unless `file` has the same rows: pyarrow versions differ in their bytes."""
    table = table.reset_index(drop=True)
    previous = read_optional_table(file)
    if previous is None or not previous.equals(table):
        write_atomic(file, table.to_parquet(compression="zstd"))


def write_curve(file: Path, curve: Sequence[dict[str, float]]) -> None:
    """Write a training `curve` as CSV. DVC's plots need `step` and `loss` even if it is empty."""
    header = list(dict.fromkeys(["step", "loss", *(name for point in curve for name in point)]))
    write_csv(file, header, ([point.get(name) for name in header] for point in curve))


def write_frame(file: Path, table: pd.DataFrame) -> None:
    """Like `write_csv`, for the columns of `table`. NaN is written as an empty cell."""
    write_csv(file, [*table.columns], table.astype(object).fillna("").to_numpy().tolist())


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Atomically write `header` and `rows`, with no cell that a spreadsheet would evaluate."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *map(escape_formulas, rows)])
    write_atomic(file, text.getvalue())

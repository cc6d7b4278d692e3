"""Finds the file and the label of each row of a table: in a column, or one-hot encoded."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from hffsl.data.annotations.label_studio import parse_choices
from hffsl.data.annotations.tables import FILE_COLUMNS, LABEL_COLUMNS, Table
from hffsl.data.file_types import find_split_word, parse_split
from hffsl.errors import HffslError

SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition", "usage")
SAMPLE_ROW_COUNT = 50
# Label Studio's bookkeeping, and captions.
NON_LABEL_COLUMNS = (
    *("", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "text", "caption"),
    *("prompt", "description", "width", "height", *SPLIT_COLUMNS),
)
FLAGS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# As Excel writes them, in English and in other languages.
SPREADSHEET_ERROR = re.compile(r"(?i)#(N/[AD]|NV|N\.A\.?|DIV/0!|GETTING_DATA|[^\s\d]+[!?])|Err:\d+")


class Row(NamedTuple):
    location: str
    """The label file and the line number, for error messages."""
    file: str
    label: str
    split: str

    def find_error(self) -> str | None:
        """Return an error message if `label` cannot be a class."""
        if SPREADSHEET_ERROR.fullmatch(self.label):
            return f"the spreadsheet error {self.label} instead of a label in {self.location}"
        return None if self.label else f"empty label in {self.location}"


def parse_rows(
    name: str, table: Table, is_image: Callable[[str], bool], guess: bool
) -> Iterator[Row]:
    """Yield a row for each label in `table`.

    Args:
        name: The name of the file, which may give the split of its rows.
        table: Its content.
        is_image: Returns whether a cell names an image of the dataset.
        guess: Whether a column with an unknown header may be the label column.
    """
    columns, file_index = table.columns, _find_file_column(table, is_image)
    default_split = find_split_word(PurePosixPath(name).stem)
    rows = [(location, cells) for location, cells in table.rows if cells[file_index]]
    others = [i for i, x in enumerate(columns) if i != file_index and table.header[i]]
    split_index = next((i for i in others if columns[i] in SPLIT_COLUMNS), None)
    flag_indices = _find_one_hot_columns(table, others)
    label_index = None if flag_indices else _find_label_column(table, file_index, guess)
    if label_index is None and not flag_indices and rows and default_split != "test":
        raise HffslError(f"{name}: no label column among {table.header[:20]}; name one `label`")
    for location, cells in rows:
        if label_index is None:  # Roboflow has a column for the images without a class.
            indices = (i for i in flag_indices if FLAGS.get(cells[i].lower()))
            labels = [table.header[index] for index in indices if columns[index] != "unlabeled"]
        else:
            labels = parse_choices(cells[label_index])
        split = default_split if split_index is None else parse_split(cells[split_index])
        yield from (Row(location, cells[file_index], label, split) for label in labels or [""])


def _find_one_hot_columns(table: Table, indices: list[int]) -> list[int]:
    """Return those of the columns `indices` that encode the class, if no column names it."""
    columns, rows = table.columns, [[cell.lower() for cell in cells] for _, cells in table.rows]
    flags = [i for i in indices if 2 * sum(cells[i] in FLAGS for cells in rows) > len(rows)]
    # A binary label beside another flag, as in `file,label,is_valid`, is no one-hot encoding.
    is_binary = len(flags) <= 2 and any(columns[i] in ("label", "class", "target") for i in flags)
    if (
        len(flags) < 2
        or is_binary
        or any(columns[i] in LABEL_COLUMNS for i in {*indices} - {*flags})
    ):
        return []
    one_hot_count = sum(sum(FLAGS.get(cells[i], 0) for i in flags) == 1 for cells in rows)
    return flags if 2 * one_hot_count > len(rows) else []


def _find_file_column(table: Table, is_image: Callable[[str], bool]) -> int:
    """Return the index of the column that names the most images, with their extensions if any."""
    rows, columns = [cells for _, cells in table.rows[:SAMPLE_ROW_COUNT]], table.columns

    def score_column(index: int) -> tuple[bool, bool, int]:
        names = {cells[index] for cells in rows if is_image(cells[index])}
        has_images = 2 * len(names) > len(rows)
        rank = [*FILE_COLUMNS, columns[index]].index(columns[index])
        return has_images, has_images and any("." in name for name in names), -rank

    indices = (index for index, column in enumerate(columns) if column not in LABEL_COLUMNS)
    return max(indices, key=score_column)


def _find_label_column(table: Table, file_index: int, guess: bool) -> int | None:
    """Return the index of a known column, or with `guess` of the only one whose values repeat."""
    columns = table.columns
    if known := [column for column in LABEL_COLUMNS if column in columns]:
        return columns.index(known[0])
    indices = [i for i, x in enumerate(columns) if i != file_index and x not in NON_LABEL_COLUMNS]
    indices = [i for i in indices if len({cells[i] for _, cells in table.rows}) < len(table.rows)]
    return indices[0] if guess and len(indices) == 1 else None

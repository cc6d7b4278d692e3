"""Reads a CSV file, a workbook or a JSON export as a table of strings."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from hffsl.data.annotations.label_studio import flatten_task
from hffsl.data.archives import MAX_FILE_BYTES
from hffsl.data.file_types import clean_name
from hffsl.errors import HffslError

# In order of precedence, in lowercase and without separators.
FILE_COLUMNS = (
    *("file", "filename", "image", "path", "filepath", "fname", "imagepath", "imagename"),
    *("imagefile", "imagefilename", "img", "imgpath", "imgname", "images", "files", "filenames"),
    *(
        "filepaths",
        "photo",
        "picture",
        "url",
        "imageurl",
        "imageid",
        "imgid",
        "idcode",
        "id",
        "name",
    ),
)
LABEL_COLUMNS = (
    *("label", "class", "labels", "classes", "classname", "labelname", "category", "categoryname"),
    *("choice", "choices", "species", "breed", "target", "diagnosis", "tag", "tags", "product"),
    *("sku", "classid", "labelid", "categoryid"),
)
# Any other header that may name files, such as photo_id. A dot or a digit shows a file name.
FILE_COLUMN_WORD = re.compile(r"(?i)[^.\d]*(file|image|img|photo|path|url)[^.\d]*")
DELIMITERS = ",;\t|"
# A spreadsheet may have a title above its header.
MAX_HEADER_LINE = 20
MAX_HEADER_LENGTH = 10**5


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[str, list[str]]]
    """Each row's location for error messages, and its cells, as many as the header has."""

    @property
    def columns(self) -> list[str]:
        """The header in the form of FILE_COLUMNS."""
        return [*map(normalize_column, self.header)]


def normalize_column(name: str) -> str:
    """Return `name` in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def read_table(name: str, content: bytes) -> Table:
    """Parse the file `name`, in the format that its suffix gives."""
    suffix = name.rpartition(".")[2].lower()
    if suffix in ("xlsx", "xlsm"):
        return _read_workbook(name, content)
    if suffix not in ("csv", "tsv", "txt", "json", "jsonl"):
        raise HffslError(f"{name}: unsupported format; save it as CSV or .xlsx")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise HffslError(f'{name}: not UTF-8 text; save it as "CSV UTF-8"') from error
    return _read_json(name, text, suffix) if suffix.startswith("json") else _read_csv(name, text)


def _read_csv(name: str, text: str) -> Table:
    lines = io.StringIO(text, newline="").readlines()
    positions = list(product(range(min(len(lines), MAX_HEADER_LINE)), DELIMITERS))
    candidates = [
        next(csv.reader([lines[index][:MAX_HEADER_LENGTH]], delimiter=d, skipinitialspace=True))
        for index, d in positions
    ]
    header = candidates[choice := _find_header(name, candidates)]
    index, delimiter = positions[choice]
    reader = csv.reader(lines[index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, location = [], f"{name}, line {index + 2}"
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                hint = f"quote each value that contains {delimiter!r}"
                raise HffslError(f"{location}: more fields than the header has; {hint}")
            rows.append((location, cells))
            location = f"{name}, line {index + reader.line_num + 2}"
    except csv.Error as error:
        raise HffslError(f"{location}: {error}; check its quotes") from error
    return _create_table(header, rows)


def _read_workbook(name: str, content: bytes) -> Table:
    """Read the sheet with the best header, with the stored results of any formulas."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(info.file_size for info in archive.infolist()) > MAX_FILE_BYTES:
                raise HffslError(f"{name}: extracts to over 1 GiB")
        sheets = load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
        grids = [list(_read_sheet(sheet)) for sheet in sheets]
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise HffslError(f"{name}: corrupt or password-protected workbook") from error
    positions = [(s, i) for s, grid in enumerate(grids) for i in range(len(grid[:MAX_HEADER_LINE]))]
    sheet_index, index = positions[_find_header(name, [grids[s][i] for s, i in positions])]
    header, *rows = grids[sheet_index][index:]
    locations = (f"{name}, row {index + 2 + offset}" for offset in range(len(rows)))
    return _create_table(header, list(zip(locations, rows, strict=True)))


def _read_sheet(sheet: Any) -> Iterator[list[str]]:  # noqa: ANN401
    sheet.reset_dimensions()  # Some programs store a wrong size.
    for row in sheet.iter_rows(values_only=True):
        yield [*map(_format_cell, row)]


def _read_json(name: str, text: str, suffix: str) -> Table:
    try:
        lines = filter(str.strip, io.StringIO(text, newline=None))
        records = [*map(json.loads, lines)] if suffix == "jsonl" else json.loads(text)
        if isinstance(records, dict) and all(isinstance(x, str | int) for x in records.values()):
            records = [{"file": file, "label": label} for file, label in records.items()]
        records = [*map(flatten_task, records)]
    except json.JSONDecodeError as error:
        raise HffslError(f"{name}: corrupt or truncated JSON ({error})") from error
    except (TypeError, AttributeError, KeyError, RecursionError) as error:
        expected = "a Label Studio export, or records with a file and a label"
        raise HffslError(f"{name}: unsupported structure; expected {expected}") from error
    header = list(dict.fromkeys(key for record in records for key in record))
    _find_header(name, [header])
    cells = ([_format_cell(record.get(key)) for key in header] for record in records)
    return _create_table(header, [(f"{name}, record {n}", row) for n, row in enumerate(cells, 1)])


def _find_header(name: str, candidates: list[list[str]]) -> int:
    """Return the index of the first of the rows that look most like a header."""
    scores = [*map(_score_header, candidates)]
    if not any(map(any, scores)):
        raise HffslError(f"{name}: no header with a file and a label column, such as `file,label`")
    return scores.index(max(scores))


def _score_header(row: list[str]) -> tuple[bool, ...]:
    """A title may also have a word such as `name` or `photos`, so those count least."""
    columns = {*map(normalize_column, row)} - {""}
    has_file_column = not columns.isdisjoint(FILE_COLUMNS)
    if len(columns) < 2 or not (has_file_column or any(map(FILE_COLUMN_WORD.fullmatch, row))):
        return ()
    is_specific = not (columns - {"id", "name"}).isdisjoint(FILE_COLUMNS)
    return not columns.isdisjoint(LABEL_COLUMNS), is_specific, has_file_column, True


def _create_table(header: list[str], rows: list[tuple[str, list[str]]]) -> Table:
    def clean_cells(cells: list[str]) -> list[str]:
        padded = (cells + [""] * len(header))[: len(header)]
        return [clean_name(cell) for cell in padded]

    header, cleaned = clean_cells(header), ((location, clean_cells(x)) for location, x in rows)
    # Concatenated files repeat the header.
    return Table(header, [(location, x) for location, x in cleaned if any(x) and x != header])


def _format_cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | dict):
        return json.dumps(value)
    return "" if value is None else str(value)

"""Prints predictions as a table, CSV or JSON Lines, one batch at a time."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from functools import partial
from typing import Any

from hffsl.errors import HffslError
from hffsl.utils.text import escape_controls, escape_formulas

CSV_COLUMNS = ("file", "label", "score", "known", "top", "error")

Row = dict[str, Any]
"""`file`, `label`, `score`, `known`, `top` and any `neighbors`; or `file` and `error`."""


class OutputFormat(StrEnum):
    """The values of `--format` for rows."""

    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


def print_rows(
    batches: Iterable[list[Row]], output_format: OutputFormat, *, has_neighbors: bool = False
) -> None:
    """Write `batches` to stdout as UTF-8. Afterwards, raise HffslError if any row is an error."""
    columns = (*CSV_COLUMNS, "neighbors") if has_neighbors else CSV_COLUMNS
    printers: dict[OutputFormat, Callable[[list[Row]], None]] = {
        OutputFormat.TABLE: _TablePrinter(),
        OutputFormat.CSV: partial(print_csv, columns=columns),
        OutputFormat.JSONL: print_jsonl,
    }
    print_batch, error_flags = printers[output_format], list[bool]()
    use_utf8_output()
    if output_format is OutputFormat.CSV:
        sys.stdout.write(",".join(columns) + "\n")
    for rows in batches:
        print_batch(rows)
        sys.stdout.flush()
        error_flags += ("error" in row for row in rows)
    if any(error_flags):
        raise HffslError(f"{sum(error_flags):,} of {len(error_flags):,} files could not be read")


def use_utf8_output() -> None:
    """Encode stdout as UTF-8, whatever the locale is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def print_jsonl(rows: list[Row]) -> None:
    """Write a line of JSON for each of `rows`."""
    sys.stdout.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def print_csv(rows: list[Row], columns: Sequence[str]) -> None:
    """Write the `columns` of `rows`, without a header. A list is written as JSON."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in rows:
        values = map(row.get, columns)
        cells = (json.dumps(x, ensure_ascii=False) if isinstance(x, list) else x for x in values)
        writer.writerow(escape_formulas(cells))


class _TablePrinter:
    """Prints a line for each listed class. The label is last, so it needs no truncation."""

    _column_width = 0

    def __call__(self, rows: list[Row]) -> None:
        lines = [] if self._column_width else [("FILE", "KNOWN", "SCORE", "LABEL")]
        for row in rows:
            file = escape_controls(row["file"])
            if "error" in row:
                lines.append((file, "", "", f"error: {row['error']}"))
                continue
            first_cells = (file, "yes" if row["known"] else "no")
            for class_score in row["top"]:
                lines.append((*first_cells, f"{class_score['score']:.1%}", class_score["label"]))
                first_cells = ("", "")
            for neighbor in row.get("neighbors", []):
                source = f" ({neighbor['file']})" if neighbor["file"] else ""
                similarity = f"{neighbor['similarity']:.3f}"
                lines.append(("", "near", similarity, neighbor["label"] + source))
        width = self._column_width = max(self._column_width, *(len(line[0]) for line in lines))
        for file, known, score, label in lines:
            sys.stdout.write(f"{file:<{width}}  {known:<5}  {score:>6}  {escape_controls(label)}\n")

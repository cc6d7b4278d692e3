"""The output of `hffsl evaluate` and `hffsl audit`."""

import json
import sys
from collections.abc import Sequence

import pandas as pd
import typer

from hffsl.auditing.findings import summarize_findings
from hffsl.cli.output import OutputFormat, print_csv, print_jsonl, use_utf8_output
from hffsl.evaluation.accuracy_report import convert_to_records
from hffsl.evaluation.dataset_report import DatasetReport
from hffsl.evaluation.intervals import format_accuracy
from hffsl.reporting.accuracy_sections import describe_limit, tabulate_classes, tabulate_coverage
from hffsl.reporting.dataset_page import SPLIT_NAMES, describe_open_set, list_warnings
from hffsl.reporting.page import Table
from hffsl.utils.text import escape_controls

MAX_CLASS_ROWS = 20
MAX_PAIR_ROWS = 10


def print_report(report: DatasetReport, *, as_json: bool) -> None:
    """Write `report` to stdout, and its warnings to stderr."""
    use_utf8_output()
    if as_json:
        sys.stdout.write(json.dumps(report.to_dict(), ensure_ascii=False, indent=2) + "\n")
    else:
        _print_summary(report)
    for warning in list_warnings(report):
        typer.echo(escape_controls(f"warning: {warning}"), err=True)


def print_findings(findings: pd.DataFrame, output_format: OutputFormat) -> None:
    """Write `findings` to stdout. A table is followed by their summary."""
    use_utf8_output()
    if output_format is OutputFormat.JSONL:
        print_jsonl(convert_to_records(findings))
    elif output_format is OutputFormat.CSV:
        sys.stdout.write(",".join(findings.columns) + "\n")
        print_csv(convert_to_records(findings), [*findings.columns])
    else:
        rows = [(*cells, f"{score:.2f}") for *cells, score in findings.to_numpy()]
        _print_table(Table([*findings.columns], rows, (4,)))
        typer.echo(f"audit: {summarize_findings(findings)}")


def _print_summary(report: DatasetReport) -> None:
    error = report.calibration_error
    lines = {
        "Scored": SPLIT_NAMES[report.split].lower(),
        "Top-1": format_accuracy(report.top1, report.image_count),
        "Top-5": format_accuracy(report.top5, report.image_count),
        "Calibration": "n/a" if error is None else f"scores are off by {error:.1f} points",
        "Unknown": describe_open_set(report),
    }
    for title, text in lines.items():
        typer.echo(f"{typer.style(f'{title:<12}', bold=True)} {text}")
    typer.echo()
    _print_table(tabulate_classes(report, MAX_CLASS_ROWS))
    if limit := describe_limit(len(report.per_class), MAX_CLASS_ROWS, "weakest"):
        typer.echo(f"{limit.strip()} --format json and --report have more.\n")
    pairs = [
        (a, b, f"{count:,}") for a, b, count in report.confused_pairs[:MAX_PAIR_ROWS].to_numpy()
    ]
    _print_table(Table(("Class", "Predicted as", "Images"), pairs, (2,)))
    _print_table(tabulate_coverage(report))


def _print_table(table: Table) -> None:
    """Print aligned columns and an empty line, or nothing if there are no rows."""
    lines: list[Sequence[str]] = [[*map(str.upper, table.headers)]]
    lines += [[*map(escape_controls, row)] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in [*lines, []] if table.rows else []:
        cells = (
            (cell.rjust if index in table.numeric_columns else cell.ljust)(widths[index])
            for index, cell in enumerate(line)
        )
        typer.echo("  ".join(cells).rstrip())

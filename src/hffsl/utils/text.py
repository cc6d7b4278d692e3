"""Escaping and formatting of text for terminals, spreadsheets and Markdown."""

import re
from collections.abc import Iterable, Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
MAX_LISTED_ITEMS = 5
MAX_ITEM_LENGTH = 200
MAX_CODE_LENGTH = 900


def escape_formulas(row: Iterable[object]) -> list[object]:
    """Prefix an apostrophe to each cell of `row` that a spreadsheet would evaluate."""
    return [f"'{x}" if isinstance(x, str) and x.startswith(FORMULA_PREFIXES) else x for x in row]


def escape_controls(text: str) -> str:
    """Replace the control characters in `text` with backslash escapes, for a terminal."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def format_code(text: str) -> str:
    """Return a Markdown code span, in which `text` is not parsed as markup."""
    return "`{}`".format(shorten(escape_controls(text), MAX_CODE_LENGTH).replace("`", "'"))


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "1,200 classes"."""
    suffix = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_percent(percentage: float | None) -> str:
    """Return `percentage` with two decimals, or "n/a" for None."""
    return "n/a" if percentage is None else f"{percentage:.2f}%"


def format_list(items: Sequence[str]) -> str:
    """Return the first `items` and the number of the others, with a bounded length."""
    parts = [shorten(item, MAX_ITEM_LENGTH) for item in items[:MAX_LISTED_ITEMS]]
    omitted_count = len(items) - len(parts)
    return ", ".join(parts) + (f" and {omitted_count:,} more" if omitted_count else "")


def shorten(text: str, max_length: int) -> str:
    """Return `text`, without its middle if it is longer than `max_length`."""
    length = (max_length - 3) // 2
    return text if len(text) <= max_length else f"{text[:length]}...{text[-length:]}"

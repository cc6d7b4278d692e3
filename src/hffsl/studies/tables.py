"""Markdown tables that are also readable in a terminal."""

import pandas as pd


def format_mean_and_std(values: "pd.Series[float]") -> str:
    """Return "mean ± std" of `values`, the mean of a single value, or "n/a" if one is missing."""
    if values.isna().any():
        return "n/a"
    return f"{values.mean():.2f}" + (f" ± {values.std():.2f}" if len(values) > 1 else "")


def format_markdown(table: pd.DataFrame) -> str:
    """Return `table` without its index, with floats to two decimals and missing values empty."""
    strings = table.map(lambda value: f"{value:.2f}" if isinstance(value, float) else str(value))
    return strings.mask(table.isna(), "").to_markdown(index=False, disable_numparse=True)

"""Sweeps of the margin and the GOR weight (lambda), in each training stage."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from hffsl.config.schema import Params
from hffsl.evaluation.plots import save_figure
from hffsl.studies.definitions.base import NOVEL_TOP1, PAPER_SETTINGS, SHOTS, Study
from hffsl.studies.definitions.comparison import PUBLISHED
from hffsl.studies.runner import Trial
from hffsl.studies.tables import format_markdown, format_mean_and_std

MARGINS = (0, 0.1, 0.2, 0.4, 0.6)
# From the paper's range to beyond its equivalent in the authors' implementation.
GOR_WEIGHTS = (0, 1e-4, 1, 10, 100)
# The paper's datasets by their base, novel and val class counts, in the order of PUBLISHED.
DATASETS = {(3856, 2636, 0): "Omniglot", (632, 674, 88): "Fungi", (522, 410, 68): "ImageNet64"}
PUBLISHED_TOP1 = dict(zip(DATASETS.values(), PUBLISHED.loc["HF-FSL"], strict=True))


class Sweep(NamedTuple):
    values: tuple[float, ...]
    recommendation: str
    """The values that the paper recommends."""


SWEEPS = {
    "pretrain.margin": Sweep(MARGINS, "0"),
    "pretrain.gor": Sweep(GOR_WEIGHTS, "0.00001 to 0.0001"),
    "finetune.margin": Sweep(MARGINS, "above 0"),
    "finetune.gor": Sweep(GOR_WEIGHTS, "up to 0.001"),
}


def create_trials(_params: Params, _dataset_index: pd.DataFrame) -> list[Trial]:
    """Return a trial for each value of each sweep."""
    return [
        Trial({"setting": key, "value": f"{value:g}"}, {**PAPER_SETTINGS, key: value})
        for key, sweep in SWEEPS.items()
        for value in sweep.values
    ]


def render_report(results: pd.DataFrame, plot_path: Path) -> str:
    """Plot `results` to `plot_path`, and return a Markdown table that links to the plot."""
    _plot_sweeps(results, plot_path)
    table = results.groupby(["setting", "value"], sort=False)[NOVEL_TOP1].agg(format_mean_and_std)
    rows = table.reset_index().set_axis(["Setting", "Value", "Top-1"], axis="columns")
    keys = rows["Setting"].drop_duplicates()
    rows["The paper recommends"] = keys.map(lambda key: SWEEPS[key].recommendation)
    return (
        f"Top-1 among the novel classes, with {SHOTS} shots. One setting varies at a time.\n\n"
        f"{format_markdown(rows)}\n\n![The sweeps]({plot_path.name})"
    )


def identify_dataset(results: pd.DataFrame) -> str | None:
    """Return the name of the paper's dataset that has the class counts in `results`, if any."""
    base, novel, val = (results[f"classes.{role}"].max() for role in ("base", "novel", "val"))
    return DATASETS.get((base, novel, val))


def _plot_sweeps(results: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    panels = figure.subplots(2, 2, sharey=True).ravel()
    dataset = identify_dataset(results)
    for axes, (key, sweep) in zip(panels, SWEEPS.items(), strict=True):
        by_value = results[results["setting"] == key].groupby("value", sort=False)
        for model in ("finetuned", "imprinted"):
            top1 = by_value[f"{model}.novel_top1"]
            means = top1.mean()
            axes.errorbar(means.index, means, top1.std().fillna(0), fmt=".-", label=model)
        if dataset:
            label = f"published, on {dataset}"
            axes.axhline(PUBLISHED_TOP1[dataset], color="tab:gray", linestyle="--", label=label)
        axes.set(xlabel=f"{key} (the paper recommends {sweep.recommendation})")
        axes.grid(alpha=0.3)
    figure.supylabel("Top-1 among the novel classes (%)", fontsize="medium")
    panels[0].legend()
    save_figure(figure, path)


STUDY = Study("Sensitivity", create_trials, render_report)

"""The grid of Hariharan and Girshick (2017): feature regularizers, hallucination and n shots."""

from pathlib import Path

import pandas as pd

from hffsl.config.schema import Params
from hffsl.studies.definitions.base import PAPER_SETTINGS, Study
from hffsl.studies.runner import Trial
from hffsl.studies.tables import format_markdown, format_mean_and_std

# For each shot count, the number of examples per class after hallucination.
TARGET_COUNTS = {1: 20, 2: 20, 5: 10, 10: 12, 20: 24}
# A linear classifier is trained from scratch on frozen features, with class-balanced sampling.
# The regularizer weights, the learning rate and the counts are from `hffsl tune` (docs/studies.md).
SETTINGS = {
    **PAPER_SETTINGS,
    "pretrain.method": "cross-entropy",
    "pretrain.gor": 0,
    "finetune.tune": "weights",
    "finetune.start": "random",
    "finetune.replay": "all",
    "finetune.balance": True,
    "finetune.gor": 0,
    "finetune.optimizer": "adamw",
    "finetune.head_lr": 0.002,
    "finetune.batch_size": 1000,
    "finetune.epochs": 200,
    "finetune.max_steps": 200,
    "finetune.touch_up_steps": None,
}
REGULARIZERS = {
    "Plain": {},
    "SGM": {"pretrain.shrink": "sgm", "pretrain.shrink_weight": 0.02},
    "Batch SGM": {"pretrain.shrink": "batch-sgm", "pretrain.shrink_weight": 5},
    "L2": {"pretrain.shrink": "l2", "pretrain.shrink_weight": 0.02},
}
NAME_SUFFIX = " + hallucination"
# On ImageNet, with ResNet-10.
PUBLISHED_NOVEL_TOP5 = pd.DataFrame(
    [(14.1, 33.3, 56.2), (29.7, 42.2, 56.1), (23.1, 42.4, 61.7), (32.8, 46.4, 61.7)],
    index=["Plain", f"Plain{NAME_SUFFIX}", "SGM", f"SGM{NAME_SUFFIX}"],
    columns=[f"Paper: n = {shots}" for shots in (1, 2, 5)],
)
METRIC_PREFIXES = {"Novel": "joint_novel", "Base": "joint_base", "All": "joint"}


def create_trials(_params: Params, dataset_index: pd.DataFrame) -> list[Trial]:
    """Return the grid, for shot counts below the median novel class size in `dataset_index`.

    A class of that size then has at least one query.
    """
    median_size = dataset_index[dataset_index["role"] == "novel"].groupby("label").size().median()
    return [
        Trial(
            {"features": name + (NAME_SUFFIX if count else ""), "shots": shots},
            {**SETTINGS, **overrides, "split.shots": shots, "finetune.hallucinate.count": count},
        )
        for name, overrides in REGULARIZERS.items()
        for shots in TARGET_COUNTS
        for count in (0, TARGET_COUNTS[shots])
        if shots < max(median_size, 2)
    ]


def render_report(results: pd.DataFrame, _plot_path: Path) -> str:
    """Return a Markdown table of `results` for each query subset, at top-5 and top-1."""
    sections = [
        "All queries are scored among base and novel classes together, with n shots per novel "
        "class. The paper's results are on ImageNet."
    ]
    for k in (5, 1):
        for subset, prefix in METRIC_PREFIXES.items():
            table = _create_table(results, f"{prefix}_top{k}")
            if (subset, k) == ("Novel", 5):
                table = table.join(PUBLISHED_NOVEL_TOP5)
            sections += [f"## {subset} classes, top-{k}", format_markdown(table.reset_index())]
    return "\n\n".join(sections)


def _create_table(results: pd.DataFrame, metric: str) -> pd.DataFrame:
    plain = results[results["features"] == "Plain"]
    imprinted = plain.assign(features="Plain, imprinted", accuracy=plain[f"imprinted.{metric}"])
    rows = pd.concat([results.assign(accuracy=results[f"finetuned.{metric}"]), imprinted])
    table = rows.pivot_table("accuracy", "features", "shots", format_mean_and_std, sort=False)
    return table.add_prefix("n = ").rename_axis("Features")


TITLE = "Shrinking and hallucinating features"  # From the title of the paper.
STUDY = Study(TITLE, create_trials, render_report, required_shots=1)

"""Compare HF-FSL with four baselines, each with and without Confusable Learning (CL)."""

from itertools import product
from pathlib import Path

import pandas as pd

from hffsl.config.schema import Params
from hffsl.studies.definitions import base
from hffsl.studies.runner import Trial
from hffsl.studies.tables import format_markdown, format_mean_and_std

# Dang et al., 2023.
PUBLISHED = pd.DataFrame.from_dict(
    {
        "PN": (69.90, 6.96, 6.02),
        "PN + CL": (73.21, 7.29, 6.27),
        "MN": (68.04, 7.26, 4.79),
        "MN + CL": (71.07, 7.92, 5.41),
        "PMN": (69.73, 6.96, 5.90),
        "PMN + CL": (73.68, 7.28, 6.41),
        "R2D2": (66.12, 7.92, 7.78),
        "R2D2 + CL": (74.72, 8.04, 8.46),
        "HF-FSL": (82.39, 21.75, 9.36),
    },
    orient="index",
    columns=["Paper: Omniglot", "Fungi", "ImageNet64"],
)
# The factors for pretrain.lr and pretrain.head_lr, tuned for each baseline: see docs/studies.md.
LR_FACTORS = {"pn": (0.5, 0.1), "mn": (1, 1), "pmn": (0.5, 0.1), "r2d2": (0.5, 1)}


def create_trials(params: Params, _dataset_index: pd.DataFrame) -> list[Trial]:
    """Return a trial for each baseline, and for HF-FSL with and without the `params` additions."""
    trials = []
    for (method, factors), uses_cl in product(LR_FACTORS.items(), (False, True)):
        overrides = base.PAPER_SETTINGS | base.scale_learning_rates(params, "pretrain", factors)
        overrides |= {"pretrain.method": method, "pretrain.episode.confusable": uses_cl}
        if params.pretrain.max_steps and params.finetune.max_steps:
            # A baseline is not fine-tuned, so the fine-tuning steps are added to its episodes.
            overrides["pretrain.max_steps"] = params.pretrain.max_steps + params.finetune.max_steps
        trials.append(Trial({"method": method.upper() + (" + CL" if uses_cl else "")}, overrides))
    with_additions = Trial({"method": "HF-FSL + additions"}, {"split.shots": base.SHOTS})
    return [*trials, Trial({"method": "HF-FSL"}, base.PAPER_SETTINGS), with_additions]


def render_report(results: pd.DataFrame, _plot_path: Path) -> str:
    """Return a Markdown table of the top-1 accuracy in `results` and in the paper."""
    columns = {base.NOVEL_TOP1: "Top-1", "finetuned.joint_novel_top1": "Among all classes"}
    measured = results.groupby("method", sort=False)[[*columns]].agg(format_mean_and_std)
    table = measured.rename(columns=columns).join(PUBLISHED).reset_index(names="Method")
    return (
        f"Top-1 of the novel queries, with {base.SHOTS} shots. The additions are from params.yaml."
        f"\n\n{format_markdown(table)}"
    )


STUDY = base.Study("Comparison of methods", create_trials, render_report)

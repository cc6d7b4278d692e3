"""Ablation of AM-Softmax and GOR, with cross-entropy as the baseline."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.studies.definitions.base import NOVEL_TOP1, PAPER_SETTINGS, Study, scale_learning_rates
from hffsl.studies.runner import Trial
from hffsl.studies.tables import format_markdown, format_mean_and_std

SHOT_COUNTS = (1, 2, 5)
NO_GOR = {"pretrain.gor": 0, "finetune.gor": 0}
# The factors for finetune.lr and finetune.head_lr, tuned for a linear head: see docs/studies.md.
LINEAR_LR_FACTORS = (0.3, 0.1)
# Dang et al., 2023, on Omniglot.
PUBLISHED = pd.DataFrame(
    [(43.61, 60.33, 76.00), (48.23, 63.52, 77.42), (55.77, 68.91, 80.13), (56.83, 70.23, 82.39)],
    index=["Cross-entropy", "AM-Softmax", "Cross-entropy + GOR", "AM-Softmax + GOR"],
    columns=[f"Paper: K = {shots}" for shots in SHOT_COUNTS],
)


def create_trials(params: Params, _dataset_index: pd.DataFrame) -> list[Trial]:
    """Return a trial for each loss and shot count. `params` must enable GOR."""
    if not (params.pretrain.gor or params.finetune.gor):
        raise HffslError("the ablation requires GOR; set pretrain.gor or finetune.gor above 0")
    # The paper does not define its "cross-entropy only". This implementation uses a linear head.
    learning_rates = scale_learning_rates(params, "finetune", LINEAR_LR_FACTORS)
    linear = {"pretrain.method": "cross-entropy", **learning_rates}
    losses: list[Mapping[str, object]] = [linear | NO_GOR, NO_GOR, linear, {}]
    return [
        Trial({"loss": loss, "shots": shots}, {**PAPER_SETTINGS, **overrides, "split.shots": shots})
        for loss, overrides in zip(PUBLISHED.index, losses, strict=True)
        for shots in SHOT_COUNTS
    ]


def render_report(results: pd.DataFrame, _plot_path: Path) -> str:
    """Return Markdown tables of the top-1 accuracy in `results`, after and before fine-tuning."""

    def create_table(metric: str) -> pd.DataFrame:
        table = results.pivot_table(metric, "loss", "shots", format_mean_and_std, sort=False)
        return table.add_prefix("K = ").rename_axis("Loss")

    finetuned = format_markdown(create_table(NOVEL_TOP1).join(PUBLISHED).reset_index())
    imprinted = format_markdown(create_table("imprinted.novel_top1").reset_index())
    return (
        f"Top-1 among the novel classes with K shots. The paper uses Omniglot.\n\n{finetuned}"
        f"\n\nBefore fine-tuning:\n\n{imprinted}"
    )


STUDY = Study("Ablation", create_trials, render_report, default_seed_count=3)

"""The definition of a study, and the settings that all studies start from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hffsl.config.schema import Params
from hffsl.studies.runner import Trial

NOVEL_TOP1 = "finetuned.novel_top1"
SHOTS = 5
# The paper's pretraining, imprinting and fine-tuning, with hffsl's additions disabled.
PAPER_SETTINGS = {
    "split.shots": SHOTS,
    "pretrain.method": "am-softmax",
    "pretrain.shrink": "none",
    "pretrain.choose_epoch": False,
    "pretrain.class_poses": "upright",
    "imprint.views": "upright",
    "imprint.base_weights": "learned",
    "imprint.whiten": False,
    "imprint.balance": False,
    "imprint.hubs": 0,
    "finetune.restrain": False,
    "finetune.tune": "network",
    "finetune.class_poses": "upright",
    "finetune.replay": 0,
    "finetune.reimprint": False,
    "finetune.start": "imprinted",
    "finetune.hallucinate.count": 0,
}


class Study(NamedTuple):
    title: str
    create_trials: Callable[[Params, pd.DataFrame], list[Trial]]
    """Called with the settings, after the budget is applied, and the dataset index."""
    render_report: Callable[[pd.DataFrame, Path], str]
    """Called with the results and a path at which it may save a plot. Returns Markdown."""
    default_seed_count: int = 1
    required_shots: int = SHOTS
    """The number of shots that the novel classes must support."""


def scale_learning_rates(params: Params, stage: str, factors: Sequence[float]) -> dict[str, float]:
    """Return overrides that multiply `lr` and `head_lr` of `stage` by the two `factors`.

    The rates are relative because those in `params` are tuned for its backbone and optimizer.
    """
    settings = getattr(params, stage)
    rates = {"lr": factors[0] * settings.lr, "head_lr": factors[1] * settings.head_lr}
    return {f"{stage}.{key}": float(f"{rate:.3g}") for key, rate in rates.items()}

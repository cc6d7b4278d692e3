"""Grid search on held-out classes, or else by cross-validation of the support set."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import pandas as pd

from hffsl.config.effects import describe_unused_settings
from hffsl.config.io import apply_overrides
from hffsl.config.schema import Params
from hffsl.data.roles import assign_roles
from hffsl.errors import HffslError
from hffsl.studies.runner import ACCURACY_METRICS, LogCallback, Trial, run_trials
from hffsl.studies.tables import format_markdown, format_mean_and_std
from hffsl.studies.trial import TrialExecutor
from hffsl.utils.hashing import compute_digest
from hffsl.workspace.paths import Workspace

MAX_TRIALS = 1000
MIN_DIRECTORY_COUNT = 6
# The validation split has fixed roles, and no val classes remain for selecting the best epoch.
UNTUNABLE_KEYS = ("seed", "split.roles", "split.wordnet", "split.random", "pretrain.choose_epoch")


def rank_settings(
    workspace: Workspace,
    params: Params,
    grid: Mapping[str, Sequence[object]],
    metric: str,
    seed_count: int,
    log: LogCallback,
) -> str:
    """Evaluate each combination in `grid`, and return a Markdown table with the best first.

    Args:
        workspace: The workspace that has the dataset.
        params: The base settings.
        grid: The values to try for each dotted settings key.
        metric: The member of `ACCURACY_METRICS` to rank by.
        seed_count: Number of seeds per combination.
        log: Receives progress lines, and a warning for each varied key that has no effect.
    """
    if metric not in ACCURACY_METRICS:
        raise HffslError(f"unknown metric {metric!r}; choose from {', '.join(ACCURACY_METRICS)}")
    if fixed_keys := [key for key in grid if key.startswith(UNTUNABLE_KEYS)]:
        raise HffslError(f"{fixed_keys[0]} cannot be tuned")
    if (trial_count := math.prod(map(len, grid.values()))) > MAX_TRIALS:
        raise HffslError(f"the grid has {trial_count:,} combinations; the limit is {MAX_TRIALS:,}")
    varied_keys = [key for key, values in grid.items() if len(values) > 1] or [*grid]
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    trials = [Trial({key: str(point[key]) for key in varied_keys}, point) for point in points]

    variants, executor = [apply_overrides(params, p) for p in points], TrialExecutor(workspace)
    images = assign_roles(executor.get_index(params), params.split, params.seed)
    has_base_classes = bool((images["role"] == "base").any())
    messages = [describe_unused_settings(v, varied_keys, has_base_classes) for v in variants]
    for message in sorted(set(messages[0]).intersection(*messages)):
        log(message)

    arguments = (executor, "tune", trials, params, seed_count, log)
    if create_validation_split(images).query("role == 'novel'")["label"].nunique() >= 2:
        results = run_trials(*arguments, create_validation_split)
    else:
        log("Too few val or base classes to hold out: cross-validating the support set")
        executor.fold_seed = params.seed
        results = run_trials(*arguments)
    columns = {f"{model}.{metric}": f"{metric}, {model}" for model in ("finetuned", "imprinted")}
    groups = results.rename(columns=columns).groupby(varied_keys, sort=False)[[*columns.values()]]
    ranking = groups.mean().sort_values([*columns.values()], ascending=False).index
    return format_markdown(groups.agg(format_mean_and_std).loc[ranking].reset_index())


def create_validation_split(images: pd.DataFrame) -> pd.DataFrame:
    """Return the dataset index `images` with held-out classes instead of its novel classes.

    These are the val classes if there are at least two, and otherwise a third of the base classes.
    """
    images = images[images["role"] != "novel"]
    is_held_out = images["role"] == "val"
    if images.loc[is_held_out, "label"].nunique() < 2:
        images = images[~is_held_out]
        # Hold out entire top-level directories, such as alphabets: the classes in one directory
        # are similar, and novel classes come from unseen directories.
        groups = images["label"].str.replace("/.*", "", regex=True)
        if groups.nunique() < MIN_DIRECTORY_COUNT:
            groups = images["label"]
        group_names = sorted(groups.unique(), key=lambda name: compute_digest([name]))
        is_held_out = groups.isin(group_names[: len(group_names) // 3])
    return images.assign(role=images["role"].mask(is_held_out, "novel"))

"""`hffsl study`: run a study by name and write its report to reports/studies."""

import pandas as pd

from hffsl.config.io import apply_overrides
from hffsl.config.schema import Params
from hffsl.data.roles import assign_roles
from hffsl.errors import HffslError
from hffsl.pipeline.artifacts import write_csv
from hffsl.studies.definitions import ablation, comparison, hallucination, sensitivity
from hffsl.studies.runner import LogCallback, Trial, run_trials
from hffsl.studies.trial import TrialExecutor
from hffsl.utils.files import write_atomic
from hffsl.utils.text import format_count
from hffsl.workspace.paths import Workspace

STUDY_MODULES = (comparison, ablation, sensitivity, hallucination)
STUDIES = {module.__name__.rpartition(".")[2]: module.STUDY for module in STUDY_MODULES}


def run_study(
    name: str, workspace: Workspace, params: Params, seed_count: int | None, log: LogCallback
) -> str:
    """Run a study, write its Markdown report and its CSV results, and return the report.

    Args:
        name: A key of `STUDIES`.
        workspace: The workspace that has the dataset and receives the report.
        params: The base settings, to which `params.study.budget` is applied.
        seed_count: Number of seeds per trial, or None for the default of the study.
        log: Receives a progress line for each trial.
    """
    if name not in STUDIES:
        raise HffslError(f"unknown study {name!r}; expected one of {', '.join(STUDIES)}")
    study, executor = STUDIES[name], TrialExecutor(workspace)
    seed_count, params = seed_count or study.default_seed_count, _apply_budget(params)
    images = assign_roles(executor.get_index(params), params.split, params.seed)
    for role, min_size in (("base", 2), ("novel", study.required_shots + 1)):
        class_sizes = images.loc[images["role"] == role, "label"].value_counts()
        if (class_sizes >= min_size).sum() < 2:
            raise HffslError(f"this study requires two {role} classes of {min_size} or more images")
    trials = study.create_trials(params, images)
    results = run_trials(executor, name, trials, params, seed_count, log)
    if "queries" not in results:
        raise HffslError("every trial diverged; lower the learning rates in params.yaml")

    path = workspace.studies / f"{name}.md"
    rows = results.astype(object).where(results.notna(), None).itertuples(index=False)
    write_csv(path.with_suffix(".csv"), [*results.columns], rows)
    body = study.render_report(results, path.with_suffix(".png"))
    report = f"# {study.title}\n\n{_describe_setup(results, trials, params, seed_count)}\n\n{body}"
    write_atomic(path, report + "\n")
    return f"{report}\n\nSaved in {path.relative_to(workspace.root)}, with all trials in {name}.csv"


def _apply_budget(params: Params) -> Params:
    """Apply `study.budget`, with enough epochs to reach its `max_steps` on any dataset."""
    budget = params.study.budget
    max_steps = {stage: budget.get(f"{stage}.max_steps") for stage in ("pretrain", "finetune")}
    epochs = {f"{stage}.epochs": count for stage, count in max_steps.items() if count}
    try:
        apply_overrides(params, budget)
    except HffslError as error:
        raise HffslError(f"params.yaml: study.budget: {error}") from error
    return apply_overrides(params, epochs | budget)


def _describe_setup(
    results: pd.DataFrame, trials: list[Trial], params: Params, seed_count: int
) -> str:
    def format_range(column: str) -> str:
        bounds = sorted({results[column].min(), results[column].max()})
        return " to ".join(f"{bound:,.0f}" for bound in bounds)

    budget_settings = "".join(
        f", {key} {value}"
        for key, value in params.study.budget.items()
        if not key.endswith("max_steps") and not all(key in trial.overrides for trial in trials)
    )
    std_note = ", with ± their standard deviation" if seed_count > 1 else ""
    return (
        f"{format_range('classes.base')} base and {format_range('classes.novel')} novel classes; "
        f"{format_count(seed_count, 'seed')}{std_note}.\n"
        f"A trial has {format_range('pretrain.steps')} steps of pretraining and "
        f"{format_range('finetune.steps')} of fine-tuning{budget_settings}."
    )

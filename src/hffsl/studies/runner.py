"""Runs a study's trials, each as a run in an MLflow experiment of the studies."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd

from hffsl.config.io import apply_overrides, write_params
from hffsl.config.schema import Params
from hffsl.data.roles import assign_roles
from hffsl.errors import DivergedError
from hffsl.studies.trial import TrialExecutor
from hffsl.tracking.client import open_client
from hffsl.tracking.experiment import Experiment
from hffsl.tracking.run_state import get_time_ms
from hffsl.utils.hashing import compute_digest
from hffsl.utils.text import format_percent

type LogCallback = Callable[[str], None]
ACCURACY_METRICS = (
    *("novel_top1", "novel_top5", "harmonic_mean", "joint_top1", "joint_top5"),
    *("joint_novel_top1", "joint_novel_top5", "joint_base_top1", "joint_base_top5"),
)


class Trial(NamedTuple):
    coordinates: Mapping[str, object]
    """Its position in the study's table, such as {"loss": "AM-Softmax", "shots": 2}."""
    overrides: Mapping[str, object]
    """Its settings, by dotted key."""


def run_trials(
    executor: TrialExecutor,
    study_name: str,
    trials: Sequence[Trial],
    params: Params,
    seed_count: int,
    log: LogCallback,
    reassign_roles: Callable[[pd.DataFrame], pd.DataFrame] = lambda images: images,
) -> pd.DataFrame:
    """Return a row with the coordinates, `seed` and metrics of each of `trials` and each seed.

    A trial that is already in MLflow is not run again, and one that diverges has no metrics.
    """
    # All settings are validated before the first trial runs.
    seeds, rows, workspace = range(params.seed, params.seed + seed_count), [], executor.workspace
    plan = [(t, apply_overrides(params, {**t.overrides, "seed": s})) for s in seeds for t in trials]

    def get_metrics(name: str, settings: Params) -> dict[str, float]:
        # All seeds share the roles, or one's val classes would be another's novel classes.
        index = assign_roles(executor.get_index(settings), params.split, params.seed)
        index = reassign_roles(index)
        fixed_roles = apply_overrides(settings, {"split.roles": "folders"})
        identity = compute_digest([executor.compute_key(index, fixed_roles), study_name, name])
        if not (run := experiment.find_run(identity)):
            start_time, result = get_time_ms(), executor.run_trial(index, fixed_roles)
            tags = {"identity": identity, "study": study_name}
            curves = {key: pd.DataFrame(curve) for key, curve in result["curves"].items()}
            metrics = result["metrics"]
            with (
                experiment.start_run(name, tags, settings, metrics, curves, start_time) as run_id,
                TemporaryDirectory() as directory,
            ):
                write_params(settings, Path(directory, "params.yaml"))
                client.log_artifacts(run_id, directory)
            run = client.get_run(run_id)
        return {key: value for key, value in sorted(run.data.metrics.items()) if "/" not in key}

    with ExitStack() as stack:
        with workspace.get_lock("registry"):  # Only one process may create the database.
            client = stack.enter_context(open_client(workspace))
            experiment = Experiment(client, workspace, f"{params.promote.model_name}-studies")
        for number, (trial, settings) in enumerate(plan, start=1):
            coordinates = {**trial.coordinates, "seed": settings.seed}
            name = ", ".join(f"{key} {value}" for key, value in coordinates.items())
            try:
                metrics = get_metrics(name, settings)
                summary = f"novel top-1 {format_percent(metrics.get('finetuned.novel_top1'))}"
            except DivergedError as error:
                metrics, summary = {}, str(error)
            log(f"[{number}/{len(plan)}] {name}: {summary}")
            rows.append({**coordinates, **metrics})
    results = pd.DataFrame(rows)
    columns = [f"{m}.{name}" for m in ("finetuned", "imprinted") for name in ACCURACY_METRICS]
    return results.reindex(columns=[*dict.fromkeys([*results, *columns])])

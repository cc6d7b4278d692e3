"""Small workspaces whose stages run in the test process."""

import json
import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from hffsl.config.io import dump_yaml, write_params
from hffsl.config.schema import Params
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.spec import STAGES, build_pipeline
from hffsl.workspace.paths import Workspace
from tests.support.images import write_dataset

# Every stage but `promote`.
MODEL_STAGES = tuple(STAGES)[:-1]
SMALL_PARAMS = {
    "pretrain": {"epochs": 8, "batch_size": 48, "width": 8, "embedding_dim": 32},
    "finetune": {"epochs": 2, "batch_size": 48},
    "schedule": {"settle_seconds": 0},
}
# An untrained two-dimensional embedding, which the promotion gate blocks.
DEGRADED_PARAMS = {"pretrain": {"epochs": 0, "embedding_dim": 2}, "finetune": {"epochs": 0}}
# Like the preset `photos`: no image trains the network, so all of them are cross-validated.
FROZEN_PARAMS = {
    "split": {"shots": "all"},
    "pretrain": {"epochs": 0, "width": 16, "embedding_dim": None},
    "imprint": {"whiten": True, "balance": True},
    "finetune": {"tune": "weights", "optimizer": "adamw", "head_lr": 0.001},
}
DIVERGING_PARAMS = {"finetune": {"optimizer": "sgd", "lr": 1e30, "head_lr": 1e30}}


class SimulatedKillError(Exception):
    """Aborts a stage in the test process, instead of a signal."""


def make_params(**sections):
    """Return `SMALL_PARAMS` with the keys of `sections` overridden."""
    merged = {key: SMALL_PARAMS.get(key, {}) | value for key, value in sections.items()}
    return Params.model_validate(SMALL_PARAMS | merged)


def create_stage_workspace(root):
    """Write the files that the stages read, with no DVC or git repository."""
    workspace = Workspace(root)
    write_dataset(workspace.data)
    write_params(make_params(), workspace.params_file)
    workspace.pipeline_file.write_text(dump_yaml(build_pipeline()))
    workspace.data_pointer.write_text("outs:\n- md5: abc.dir\n  path: data\n")
    return workspace


def copy_workspace(workspace, root):
    """Copy `workspace` to the new directory `root`, and return the copy."""
    shutil.copytree(workspace.root, root)
    return Workspace(root)


def list_stages_through(last_stage):
    """Return the names of the stages from `validate` to `last_stage`, inclusive."""
    return MODEL_STAGES[: MODEL_STAGES.index(last_stage) + 1]


def run_stages(workspace, stages=MODEL_STAGES, **sections):
    """Write `make_params(**sections)`, run `stages`, and return each stage's message."""
    write_params(make_params(**sections), workspace.params_file)
    return {stage: run_stage(stage, workspace).message for stage in stages}


def interrupt_training(workspace, stage, **sections):
    """Abort `stage` at step 6, which leaves a checkpoint of step 5."""
    from hffsl.training.trainer import Trainer

    run_step = Trainer.run_step

    def run_step_or_abort(trainer):
        if trainer.step == 5:
            raise SimulatedKillError
        run_step(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run_step", run_step_or_abort)
        patch.setattr("hffsl.training.callbacks.MAX_SAVE_TIME_FRACTION", float("inf"))
        with pytest.raises(SimulatedKillError):
            run_stages(workspace, [stage], workers={"checkpoint_seconds": 0}, **sections)


def read_metrics(workspace):
    """Return the content of reports/metrics.json."""
    return json.loads(workspace.metrics.read_bytes())


def read_samples(workspace):
    """Return the split with a `file` column, relative to the workspace root."""
    files = pd.read_parquet(workspace.dataset_index)[["digest", "file"]]
    return pd.read_parquet(workspace.split).merge(files)


def read_files(directory):
    """Return the content of every file below `directory`, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def query_store(workspace, sql):
    """Run `sql` on mlflow.db directly: MLflow would keep connections to a replaced file."""
    with closing(sqlite3.connect(workspace.root / "mlflow.db")) as database, database:
        return database.execute(sql).fetchall()


def get_registry_state(workspace):
    """Return the run count, the version count and the version of each alias."""
    [(run_count,)] = query_store(workspace, "select count(*) from runs")
    [(version_count,)] = query_store(workspace, "select count(*) from model_versions")
    aliases = query_store(workspace, "select alias, version from registered_model_aliases")
    return run_count, version_count, dict(aliases)

"""From `hffsl init` to a champion, with the commands that users run. Ordered scenario."""

import json
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hffsl.config.io import read_params
from hffsl.pipeline.spec import STAGES
from hffsl.workspace.paths import Workspace
from tests.support.commands import commit_all, invoke_cli, run_command, run_dvc_repro
from tests.support.images import make_drawing, write_dataset
from tests.support.pipelines import MODEL_NAME, configure_workspace
from tests.support.workspaces import get_registry_state, query_store

# Far above the duration of a test, so that a run which waits for a stable data/ times out.
SETTLE_SECONDS = 86400


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repro")
    write_dataset(directory / "images")
    run_command(directory, "hffsl", "init", "my shop", "--preset", "glyphs", "--from", "images")
    return Workspace(directory / "my shop")


def test_init_names_model_after_directory(shop):
    assert read_params(shop.params_file).promote.model_name == MODEL_NAME
    assert "none yet" in invoke_cli(shop.root, "status").stdout


def test_run_ends_with_champion_and_next_commands(shop):
    configure_workspace(shop, schedule={"settle_seconds": SETTLE_SECONDS})
    output = run_command(shop.root, "timeout", "600", "hffsl", "run")
    assert f"{MODEL_NAME} version 1" in output
    assert re.search(r"top-1 (9\d|100)\.\d\d%", output)
    assert "hffsl predict reports/samples" in output
    assert "leaked" not in output
    git_status = run_command(shop.root, "git", "status", "--porcelain", "--untracked-files=all")
    assert git_status == " M params.yaml\n?? dvc.lock\n?? reports/metrics.json\n"
    commit_all(shop.root)


def test_run_records_retrain_flow_and_one_flow_per_stage(shop):
    assert not Path(os.environ["PREFECT_HOME"], "prefect.db").exists()
    with closing(sqlite3.connect(shop.prefect_home / "prefect.db")) as database:
        runs = database.execute(
            "select flow.name, state_type from flow_run join flow on flow.id = flow_id "
            "order by start_time"
        )
        assert runs.fetchall() == [(name, "COMPLETED") for name in ("retrain", *STAGES)]


def test_second_repro_reruns_nothing(shop):
    assert run_dvc_repro(shop.root) == []
    assert get_registry_state(shop) == (1, 1, {"champion": 1})


def test_predict_uses_champion(shop, tmp_path):
    make_drawing("novel-04", 99).save(tmp_path / "query.png")
    output = run_command(shop.root, "hffsl", "predict", tmp_path / "query.png", "--format", "jsonl")
    assert json.loads(output)["label"] == "novel-04"


def test_experiment_logs_run_and_registers_nothing(shop):
    options = ("--temp", "--name", "trial", "-S", "evaluate.unknown_share=0.3")
    run_command(shop.root, "dvc", "exp", "run", *options)
    assert get_registry_state(shop) == (2, 1, {"champion": 1})
    [(artifact_uri,)] = query_store(shop, "select artifact_uri from runs where name = 'trial'")
    assert artifact_uri.startswith((shop.root / "mlruns").as_uri())


def test_dvc_plots_show_renders_all_plots(shop):
    run_command(shop.root, "dvc", "plots", "show")
    page = (shop.root / "dvc_plots" / "index.html").read_text()
    for title in ("Pretraining", "Fine-tuning", "Accuracy against", "confused_pairs"):
        assert title in page

"""Which stages the real DVC reruns after each kind of change, and what the registry then holds."""

import hashlib
import re
import shutil

import pandas as pd
import pytest
from dvc.repo import Repo
from mlflow import MlflowClient

import hffsl
from hffsl.models.serialization import CLASSES
from tests.support.commands import invoke_cli, run_command
from tests.support.images import write_class
from tests.support.pipelines import MODEL_NAME, configure_workspace, reproduce
from tests.support.workspaces import DEGRADED_PARAMS, get_registry_state, query_store

INITIAL_STATE = (1, 1, {"champion": 1})


def test_run_has_params_curves_metrics_provenance_and_plots(dvc_template):
    client = MlflowClient(f"sqlite:///{dvc_template.root / 'mlflow.db'}")
    run = client.get_run(client.get_model_version_by_alias(MODEL_NAME, "champion").run_id)
    assert run.data.params["pretrain.width"] == "8"
    assert run.data.metrics["finetuned.novel_top1"] > 90
    assert len(client.get_metric_history(run.info.run_id, "pretrain/loss")) > 10
    assert run.data.tags["data_hash"] in dvc_template.data_pointer.read_text()
    first_commit = run_command(dvc_template.root, "git", "rev-parse", "HEAD~").strip()
    assert run.data.tags["mlflow.source.git.commit"] == first_commit
    artifacts = {
        file.path
        for directory in (None, "model")
        for file in client.list_artifacts(run.info.run_id, directory)
    }
    assert artifacts >= {
        *("model/model.json", "model/classes.safetensors", "data_docs.html"),
        *("cosines.png", "accuracy_by_classes.png", "confused_pairs.png"),
    }


def test_unchanged_workspace_reruns_nothing_even_without_cache(dvc_workspace):
    assert reproduce(dvc_workspace).stages == []
    shutil.rmtree(dvc_workspace.cache)
    assert reproduce(dvc_workspace).stages == []
    assert get_registry_state(dvc_workspace) == INITIAL_STATE


def test_finetune_setting_reruns_from_finetune_and_logs_all_curves(dvc_workspace):
    configure_workspace(dvc_workspace, finetune={"lr": 0.011})
    assert reproduce(dvc_workspace).stages == ["finetune", "evaluate"]
    runs_with_curve = "select distinct run_uuid from metrics where key = 'pretrain/loss'"
    assert len(query_store(dvc_workspace, runs_with_curve)) == 2


def test_degraded_model_becomes_challenger(dvc_workspace):
    configure_workspace(dvc_workspace, **DEGRADED_PARAMS)
    reproduce(dvc_workspace)
    assert get_registry_state(dvc_workspace) == (2, 2, {"champion": 1, "challenger": 2})
    status = invoke_cli(dvc_workspace.root, "status").stdout
    assert re.search(r"blocked: .*challenger \(base top-1", status)
    with Repo() as repo:
        differences = repo.metrics.diff()["diff"]["reports/metrics.json"]
    assert differences["finetuned.novel_top1"]["diff"] < -20


def test_new_class_is_appended_without_pretraining(dvc_workspace):
    class_names = hffsl.load().classes
    write_class(dvc_workspace.data / "novel", "added")
    expected_stages = ["validate", "split", "imprint", "finetune", "evaluate"]
    assert reproduce(dvc_workspace).stages == expected_stages
    assert hffsl.load().classes == [*class_names, "added"]


def test_outdated_class_weights_leave_dvc_cache_unless_committed(dvc_workspace):
    def get_cached_weights_path():
        content = (dvc_workspace.imprinted / CLASSES).read_bytes()
        key = hashlib.md5(content, usedforsecurity=False).hexdigest()
        return dvc_workspace.root / ".dvc/cache/files/md5" / key[:2] / key[2:]

    paths = [get_cached_weights_path()]
    for label in ("first", "second"):
        write_class(dvc_workspace.data, label)
        reproduce(dvc_workspace)
        paths.append(get_cached_weights_path())
        assert paths[-1].exists()
    assert [path.exists() for path in paths] == [True, False, True]
    Repo.get(".", "artifacts/imprinted", out="../committed", rev="HEAD")
    assert len(hffsl.load("../committed").classes) == 36


def test_files_added_during_validate_are_indexed_by_next_run(dvc_workspace):
    def add_class_after_validate(stage):
        if stage == "validate":
            write_class(dvc_workspace.data, "late")

    configure_workspace(dvc_workspace, validate={"min_images": 2})
    result = reproduce(dvc_workspace, succeeds=False, after_stage=add_class_after_validate)
    assert "changed while it was being read" in result.error
    assert get_registry_state(dvc_workspace) == INITIAL_STATE
    assert "validate" in reproduce(dvc_workspace, "split").stages
    assert "late" in set(pd.read_parquet(dvc_workspace.dataset_index)["label"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("  margin:", "  margn:", "did you mean margin"), (": compact", ": compat", "mean 'compact'")],
)
def test_invalid_params_stop_before_outputs_are_deleted(old, new, message, dvc_workspace):
    file = dvc_workspace.params_file
    file.write_text(file.read_text().replace(old, new))
    assert message in reproduce(dvc_workspace, succeeds=False).error
    assert (dvc_workspace.pretrained / "model.json").exists()


def test_other_tracking_store_gets_own_champion(dvc_workspace, empty_store, tmp_path, monkeypatch):
    uri = f"sqlite:///{shutil.copy(empty_store, tmp_path)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert reproduce(dvc_workspace).stages == []
    assert str(MlflowClient(uri).get_model_version_by_alias(MODEL_NAME, "champion").version) == "1"
    assert get_registry_state(dvc_workspace) == INITIAL_STATE


def test_deleted_store_is_refilled_without_training(dvc_workspace):
    (dvc_workspace.root / "mlflow.db").unlink()
    assert reproduce(dvc_workspace).stages == []
    assert get_registry_state(dvc_workspace) == INITIAL_STATE

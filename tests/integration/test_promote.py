"""The `promote` stage, `hffsl promote` and `hffsl rollback`, on a real MLflow store."""

import random
import re
import shutil

import numpy as np
import pytest

import hffsl
from hffsl.config.io import write_params
from hffsl.pipeline.locks import acquire_stage_lock
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.spec import STAGES
from hffsl.tracking.client import open_client
from hffsl.tracking.registry import Registry
from tests.support.commands import invoke_cli, run_python_without
from tests.support.images import write_class
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import DEGRADED_PARAMS, make_params, run_stages

CLASS_COUNT = 24 + 12 + 1  # Version 2 has the base classes, the novel classes and `late`.
STAGES_FROM_PRETRAIN = list(STAGES)[2:]
STAGES_WITHOUT_PRETRAIN = [stage for stage in STAGES if stage != "pretrain"]


@pytest.fixture
def workspace(trained_workspace):
    """Versions 1 and 2 were promoted, and version 2 is the champion."""
    return trained_workspace


def get_champion(workspace):
    with open_client(workspace) as client:
        return Registry(client, "hffsl").find_by_alias("champion")


def get_champion_version(workspace):
    return int(get_champion(workspace).version)


def set_champion_alias(workspace, version):
    with open_client(workspace) as client:
        client.set_registered_model_alias("hffsl", "champion", version)


def get_status(workspace):
    return invoke_cli(workspace.root, "status").stdout


def submit_candidate(workspace, stages=STAGES_WITHOUT_PRETRAIN, **sections):
    """Run `stages`, and return the message of `promote`."""
    return run_stages_without_plots(workspace, stages, **sections)["promote"]


def submit_degraded_candidate(workspace):
    return submit_candidate(workspace, STAGES_FROM_PRETRAIN, **DEGRADED_PARAMS)


def test_copied_workspace_reads_and_writes_its_own_artifacts(workspace, trained_template):
    template_runs = sorted(trained_template.root.glob("mlruns/*"))
    assert len(hffsl.load().classes) == CLASS_COUNT
    assert "challenger" in submit_degraded_candidate(workspace)
    assert get_champion(workspace).source.startswith(workspace.root.as_uri())
    assert sorted(trained_template.root.glob("mlruns/*")) == template_runs
    assert len(list(workspace.root.glob("mlruns/*"))) == len(template_runs) + 1


def test_load_skips_mlflow_until_store_or_model_name_changes(workspace):
    code = "import hffsl; model = hffsl.load(); print(model.calibration.scale, len(model.classes))"
    assert get_champion_version(workspace) == 2
    expected_scale = hffsl.load().calibration.scale
    scale, class_count = run_python_without(["mlflow"], code).stdout.split()
    assert (float(scale), int(class_count)) == (expected_scale, CLASS_COUNT)

    set_champion_alias(workspace, 1)
    assert "mlflow" in run_python_without(["mlflow"], code).stderr
    assert np.array_equal(hffsl.load().head.weights, hffsl.load("models:/hffsl/1").head.weights)
    assert not np.array_equal(hffsl.load().head.weights, hffsl.load("models:/hffsl/2").head.weights)

    write_params(make_params(promote={"model_name": "other"}), workspace.params_file)
    with pytest.raises(hffsl.HffslError, match="other has no champion"):
        hffsl.load()


def test_promote_stage_restores_deleted_model_files(workspace):
    run_stage("promote", workspace)
    shutil.rmtree(workspace.root / "mlruns")
    with pytest.raises(hffsl.HffslError):
        hffsl.load()
    invoke_cli(workspace.root, "stage", "promote")
    assert len(hffsl.load().classes) == CLASS_COUNT


def test_promote_stage_keeps_manually_set_alias_until_next_candidate(workspace):
    set_champion_alias(workspace, 1)
    assert "made champion manually" in run_stage("promote", workspace).message
    assert get_champion_version(workspace) == 1
    write_class(workspace.data, "added")
    submit_candidate(workspace)
    assert get_champion_version(workspace) == 3


def test_promote_stage_does_not_reevaluate_blocked_candidate_after_alias_change(workspace):
    submit_degraded_candidate(workspace)
    set_champion_alias(workspace, 1)
    run_stages(workspace, ["promote"], promote={"tolerance": 100}, **DEGRADED_PARAMS)
    assert get_champion_version(workspace) == 1


def test_promote_stage_promotes_blocked_candidate_with_larger_tolerance(workspace):
    submit_degraded_candidate(workspace)
    assert get_champion_version(workspace) == 2
    run_stages(workspace, ["promote"], promote={"tolerance": 100}, **DEGRADED_PARAMS)
    assert get_champion_version(workspace) == 3


def test_gate_compares_with_best_champion_until_a_person_chooses_one(workspace):
    run_stages_without_plots(workspace, STAGES, promote={"tolerance": 100}, **DEGRADED_PARAMS)
    assert get_champion_version(workspace) == 3
    shutil.rmtree(workspace.data / "novel/novel-00")
    message = submit_candidate(workspace, STAGES, **DEGRADED_PARAMS)
    assert re.match(r"blocked: .*% for version [12]", message)
    invoke_cli(workspace.root, "promote", 4)
    shutil.rmtree(workspace.data / "novel/novel-01")
    assert submit_candidate(workspace, STAGES, **DEGRADED_PARAMS).startswith("promoted")


def test_status_shows_stage_only_while_it_holds_the_lock(workspace):
    with acquire_stage_lock(workspace, "finetune"):
        assert re.search("Running +finetune", get_status(workspace))
    workspace.running_stage_file.write_text("finetune")  # As after a kill.
    assert "Running" not in get_status(workspace)


def test_rollback_holds_champion_until_manual_promotion(workspace):
    assert "version 1 is the champion until" in invoke_cli(workspace.root, "rollback").stdout
    assert "made champion manually" in run_stage("promote", workspace).message
    write_class(workspace.data, "added")
    assert submit_candidate(workspace).startswith("held: hffsl version 3")
    assert get_champion_version(workspace) == 1
    status = get_status(workspace)
    assert "2 new classes: added, late" in status
    assert "no candidate is promoted until" in status

    invoke_cli(workspace.root, "promote", 2)
    run_stage("promote", workspace)
    assert get_champion_version(workspace) == 2
    write_class(workspace.data, "another")
    assert submit_candidate(workspace).startswith("promoted")
    assert "Hold" not in get_status(workspace)


def test_promote_command_overrides_gate_and_rollback_follows_champion_history(workspace):
    submit_degraded_candidate(workspace)
    with open_client(workspace) as client:
        tags = client.get_model_version_by_alias("hffsl", "challenger").tags
    assert tags["decision"] == "blocked"
    assert float(tags["gate.top1"]) < float(tags["gate.champion_top1"]) - 20
    assert "though the gate found" in invoke_cli(workspace.root, "promote", 3).stdout
    run_stage("promote", workspace)
    for expected_version in (3, 2):
        assert get_champion_version(workspace) == expected_version
        invoke_cli(workspace.root, "rollback")
    error = invoke_cli(workspace.root, "rollback", succeeds=False).stderr
    assert "version 1 has no previous champion" in error
    error = invoke_cli(workspace.root, "promote", 9, succeeds=False).stderr
    assert "no version 9; the newest is 3" in error


def test_rollback_fails_when_champion_history_is_exhausted(workspace):
    for version in (1, 2, 1, 2):
        invoke_cli(workspace.root, "promote", version)
    invoke_cli(workspace.root, "rollback")
    error = invoke_cli(workspace.root, "rollback", succeeds=False).stderr
    assert "version 1 has no previous champion" in error


def test_promote_stage_withdraws_challenger_after_params_are_reverted(workspace):
    submit_degraded_candidate(workspace)
    assert "blocked" in get_status(workspace)
    assert "version 2 is the champion already" in submit_candidate(workspace, STAGES_FROM_PRETRAIN)
    assert "blocked" not in get_status(workspace)


@pytest.mark.parametrize("directory_name", ["base", "novel", "added"])
def test_promote_stage_blocks_candidate_trained_on_shuffled_labels(directory_name, workspace):
    directory = workspace.data / directory_name
    if directory_name == "added":
        for index in range(10):
            write_class(directory, str(index))
    files = sorted(directory.rglob("*.png"))
    contents = [file.read_bytes() for file in files]
    random.Random(0).shuffle(contents)  # noqa: S311
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content)
    stages = STAGES if directory_name == "base" else STAGES_WITHOUT_PRETRAIN
    assert submit_candidate(workspace, stages).startswith("blocked")
    assert get_champion_version(workspace) == 2


def test_champion_reflects_extended_renamed_moved_and_deleted_classes(workspace):
    class_names, novel_directory = hffsl.load().classes, workspace.data / "novel"
    write_class(novel_directory, "novel-00", image_count=20)
    (novel_directory / "novel-01").rename(novel_directory / "renamed")
    (novel_directory / "novel-02").rename(workspace.data / "base/novel-02")
    shutil.rmtree(novel_directory / "novel-03")
    assert submit_candidate(workspace, STAGES).startswith("promoted")
    expected = [name.replace("novel-01", "renamed") for name in class_names if name != "novel-03"]
    assert hffsl.load().classes == expected
    assert "novel-02" in hffsl.load(workspace.pretrained).classes


def test_versions_with_same_network_hard_link_its_file(workspace):
    for learning_rate in (0.001, 0.002):
        write_class(workspace.data, f"class {learning_rate}")
        submit_candidate(workspace, finetune={"tune": "weights", "head_lr": learning_rate})
    network_files = workspace.root.glob("mlruns/*/*/model/network.*")
    assert max(file.stat().st_nlink for file in network_files) >= 2

"""What the MLflow UI shows of a run and of a version."""

import json
import shutil
import time

import pytest

from hffsl.errors import HffslError
from hffsl.pipeline.spec import STAGES
from hffsl.tracking import live
from hffsl.tracking.client import open_client
from hffsl.tracking.local_store import read_registry_content, relocate_store
from hffsl.tracking.run_state import RunState, get_time_ms
from hffsl.training.trainer import Trainer
from tests.support.commands import invoke_cli, wait_until
from tests.support.images import write_class
from tests.support.workspaces import DEGRADED_PARAMS, DIVERGING_PARAMS, run_stages

ARRIVAL_STAGES = ["preflight", *(name for name in STAGES if name != "pretrain")]


@pytest.fixture
def client(trained_workspace):
    with open_client(trained_workspace) as client:
        yield client


@pytest.fixture
def open_at_once(monkeypatch):
    monkeypatch.setattr(live, "OPEN_DELAY_SECONDS", 0)
    monkeypatch.setattr(live, "UPDATE_SECONDS", 0.05)


def list_runs(client):
    """The newest is first."""
    return client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )


def get_description(client, number):
    [model] = client.search_registered_models()
    return client.get_model_version(model.name, str(number)).description


def test_run_has_name_accuracy_dataset_table_and_report(client):
    run, first_run = list_runs(client)
    top1 = run.data.metrics["top1"]
    assert run.info.run_name == f"+1 class, top-1 {top1:.1f}%"
    assert first_run.info.run_name.startswith("first model, 36 classes, top-1 ")
    [dataset] = [item.dataset for item in run.inputs.dataset_inputs]
    assert dataset.name == "37 classes, 296 images"
    assert run.data.tags["data_hash"].startswith(dataset.digest)
    with open(client.download_artifacts(run.info.run_id, "per_class.json")) as file:  # noqa: PTH123
        _, counts, correct_counts, *_ = zip(*json.load(file)["data"], strict=True)
    assert (len(counts), 100 * sum(correct_counts) / sum(counts)) == (
        37,
        pytest.approx(top1, abs=0.01),
    )
    assert "report.html" in [item.path for item in client.list_artifacts(run.info.run_id)]
    assert "accuracy_by_shots/top1" in run.data.metrics
    description = get_description(client, 2)
    assert description.startswith("**Promoted**: `")
    assert "- 1 new class: `late (8 images)`" in description
    assert run.data.tags["mlflow.note.content"] == description


def test_description_follows_decisions_and_keeps_user_text(trained_workspace, client):
    shutil.rmtree(trained_workspace.data / "late")
    write_class(trained_workspace.data, "![x](y)`<b>")
    run_stages(trained_workspace, STAGES, **DEGRADED_PARAMS)
    assert list_runs(client)[0].info.run_name.startswith("+1 class, -1 class, pretrain.")
    blocked = get_description(client, 3)
    assert blocked.startswith("**Blocked**: `")
    assert "`![x](y)'<b> (8 images)`" in blocked
    assert "pretrain.epochs: 8 to 0" in blocked
    client.update_model_version(
        client.search_registered_models()[0].name, "3", f"{blocked}\n\nMy note"
    )
    invoke_cli(trained_workspace.root, "promote", 3)
    promoted = get_description(client, 3)
    assert promoted.startswith("**Promoted**: `manually")
    assert promoted.endswith(blocked.partition("\n\n")[2] + "\n\nMy note")


@pytest.mark.usefixtures("open_at_once")
def test_run_streams_curve_and_spans_pipeline(trained_workspace, client, monkeypatch):
    relocate_store(trained_workspace)
    run_step, registry_content, seen = (
        Trainer.run_step,
        read_registry_content(trained_workspace),
        [],
    )

    def run_step_after_first_point(trainer):
        if trainer.step == 2:
            wait_until(
                lambda: (
                    "finetune/loss" in list_runs(client)[0].data.metrics
                    and list_runs(client)[0].info.status == "RUNNING"
                ),
                timeout=60,
            )
            seen.append(
                (list_runs(client)[0].info.run_name, read_registry_content(trained_workspace))
            )
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", run_step_after_first_point)
    write_class(trained_workspace.data, "later")
    start_time = get_time_ms()
    run_stages(trained_workspace, ARRIVAL_STAGES)
    assert seen == [("+1 class", registry_content)]
    run, *earlier_runs = list_runs(client)
    assert (run.info.status, len(earlier_runs)) == ("FINISHED", 2)
    assert (
        start_time <= run.info.start_time <= 1000 * trained_workspace.dataset_index.stat().st_mtime
    )
    steps = [point.step for point in client.get_metric_history(run.info.run_id, "finetune/loss")]
    assert sorted(steps) == [
        *range(1, len(trained_workspace.finetune_curve.read_text().splitlines()))
    ]
    run_stages(trained_workspace, ["preflight", "promote"])
    assert [x.info.end_time for x in list_runs(client)] == [
        x.info.end_time for x in (run, *earlier_runs)
    ]


def test_short_pipeline_is_dated_back_to_preflight(trained_workspace, client):
    write_class(trained_workspace.data, "later")
    run_stages(trained_workspace, ARRIVAL_STAGES[:-1])
    RunState(start_time := int(1000 * (time.time() - 420))).write(trained_workspace)
    run_stages(trained_workspace, ["promote"])
    [run] = [run for run in list_runs(client) if run.info.start_time == start_time]
    assert run.info.end_time - start_time > 420_000


@pytest.mark.usefixtures("open_at_once")
def test_failed_and_abandoned_runs_are_ended(trained_workspace, client):
    with pytest.raises(HffslError):
        run_stages(trained_workspace, ["preflight", "finetune"], **DIVERGING_PARAMS)
    failed = list_runs(client)[0]
    assert (failed.info.status, failed.data.params["finetune.lr"]) == ("FAILED", "1e+30")
    assert "The stage finetune failed: `finetune: " in failed.data.tags["mlflow.note.content"]
    run_stages(trained_workspace, ["preflight", "finetune"])
    assert list_runs(client)[0].info.status == "RUNNING"
    run_stages(trained_workspace, ["preflight", "promote"])
    assert [run.info.status for run in list_runs(client)] == [
        "KILLED",
        "FAILED",
        "FINISHED",
        "FINISHED",
    ]

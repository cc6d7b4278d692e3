"""Training in two processes under torchrun: equivalence to one process, kills and failures."""

import re
import sys

import psutil
import pytest
import torch

from hffsl.utils.hashing import hash_directory
from tests.support.commands import (
    REPOSITORY,
    filter_live_processes,
    invoke_cli,
    run_command,
    start_process,
    wait_until,
)
from tests.support.data_parallel import CASES, compute_gradients
from tests.support.pipelines import configure_workspace, reproduce
from tests.support.workspaces import DIVERGING_PARAMS, get_registry_state, query_store, read_metrics

TWO_PROCESSES = {"processes": 2, "checkpoint_seconds": 0}
LAUNCHER = """
import sys
from pathlib import Path
from hffsl.pipeline.launcher import start_processes
start_processes(2, Path(sys.argv[1]), "-m", "tests.support.data_parallel")
"""


@pytest.fixture(scope="module")
def rank_reports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_command(REPOSITORY, sys.executable, "-c", LAUNCHER, directory)
    return [torch.load(directory / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_loss_and_gradients_of_one_process(case, rank_reports):
    expected_terms, expected_gradients, _ = compute_gradients(*CASES[case])
    max_gradient = max(gradient.abs().max().item() for gradient in expected_gradients)
    assert max_gradient > 0
    for terms, gradients, _ in (report[case] for report in rank_reports):
        assert terms == pytest.approx(expected_terms, rel=1.3e-6, abs=1e-5)
        torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=max_gradient / 1000)


def test_each_rank_runs_network_on_its_shard_only(rank_reports):
    assert [report["odd batch"][2] for report in rank_reports] == [[11], [12]]


def test_dropout_rng_differs_between_ranks_and_batch_rng_does_not(rank_reports):
    first, second = rank_reports
    assert first["rank sample"] != second["rank sample"]
    assert first["shared sample"] == second["shared sample"]


def test_ranks_listen_on_loopback_only(rank_reports):
    addresses = {address for report in rank_reports for address in report["listen addresses"]}
    assert addresses == {"127.0.0.1"}


def test_killed_training_blocks_other_runs_leaves_no_process_and_resumes(dvc_workspace):
    root = dvc_workspace.root
    configure_workspace(dvc_workspace, finetune={"epochs": 60}, workers=TWO_PROCESSES)
    with start_process(root, "dvc", "repro") as dvc:
        wait_until(lambda: any(dvc_workspace.cache.glob("checkpoints/*/state.pt")), interval=0.05)
        descendants = psutil.Process(dvc.pid).children(recursive=True)
        for process in descendants:
            process.suspend()  # Training must not end during the next two commands.
        assert "another run is in progress" in invoke_cli(root, "run", succeeds=False).stderr
        assert "is busy" in run_command(root, "dvc", "repro", succeeds=False)
        assert dvc.poll() is None
        for process in descendants:
            process.resume()
    assert len(descendants) >= 3
    wait_until(lambda: not filter_live_processes(descendants), timeout=9)

    assert "resumed after" in reproduce(dvc_workspace).summaries["finetune"]
    assert read_metrics(dvc_workspace)["finetuned"]["novel_top1"] > 80
    assert len(query_store(dvc_workspace, "select * from runs where status = 'FINISHED'")) == 2
    resumed_digest = hash_directory(dvc_workspace.finetuned)
    assert "resumed" not in invoke_cli(root, "stage", "finetune").stdout
    assert hash_directory(dvc_workspace.finetuned) == resumed_digest


def test_error_in_ranks_is_reported_once(dvc_workspace):
    pretrain = DIVERGING_PARAMS["finetune"]
    configure_workspace(dvc_workspace, pretrain=pretrain, workers=TWO_PROCESSES)
    error = reproduce(dvc_workspace, succeeds=False).error
    assert re.fullmatch(r"pretrain: the loss is .* lower pretrain\.lr.*", error)
    assert get_registry_state(dvc_workspace)[1:] == (1, {"champion": 1})

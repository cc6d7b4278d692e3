"""`hffsl study` and `hffsl tune`, on small data and a real MLflow store."""

import shutil

import pandas as pd
import pytest

from hffsl.config.io import write_params
from hffsl.errors import HffslError
from hffsl.studies.catalog import run_study
from hffsl.studies.definitions import hallucination
from hffsl.studies.runner import Trial, run_trials
from hffsl.studies.search import rank_settings
from hffsl.studies.trial import TrialExecutor
from tests.support.commands import invoke_cli
from tests.support.plots import run_stages_without_plots
from tests.support.workspaces import FROZEN_PARAMS, make_params, query_store, read_metrics

BUDGET = {"pretrain.max_steps": 6, "finetune.max_steps": 2, "finetune.hallucinate.steps": 3}
PARAMS = make_params(study={"budget": BUDGET})


@pytest.fixture
def workspace(workspace, empty_store):
    shutil.copy(empty_store, workspace.root)
    return workspace


def run_small_study(name, workspace, seed_count=None, log=print):
    """Return the study's Markdown report and its table of trials."""
    report = run_study(name, workspace, PARAMS, seed_count, log)
    return report, pd.read_csv(workspace.studies / f"{name}.csv")


def count_pretrained_models(workspace):
    return len([*workspace.cache.glob("studies/pretrained/*/training.json")])


def count_runs_by_study(workspace):
    sql = "select value, count(*) from tags where key = 'study' group by value"
    return dict(query_store(workspace, sql))


def test_comparison_reports_published_results_and_writes_no_pipeline_outputs(workspace):
    write_params(PARAMS, workspace.params_file)
    output = invoke_cli(workspace.root, "study", "comparison").stdout
    results = pd.read_csv(workspace.studies / "comparison.csv").set_index("method")
    [row] = [line for line in output.splitlines() if line.startswith("| R2D2 + CL")]
    assert f"| {results['finetuned.novel_top1']['R2D2 + CL']:.2f} " in row
    assert "| 74.72 " in row
    assert "6 to 8 steps of pretraining and 0 to 2 of fine-tuning" in output
    assert row in (workspace.studies / "comparison.md").read_text()
    assert count_runs_by_study(workspace) == {"comparison": 10}
    assert query_store(workspace, "select count(*) from model_versions") == [(0,)]
    max_steps = query_store(workspace, "select value from params where key = 'pretrain.max_steps'")
    assert sorted(max_steps) == [("6",)] * 2 + [("8",)] * 8
    assert not workspace.dataset_index.parent.exists()
    assert not workspace.metrics.exists()


def test_ablation_resumes_after_interrupt_and_shares_pretrained_models(workspace):
    def interrupt_after_fifth_trial(line):
        if line.startswith("[5/"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_small_study("ablation", workspace, seed_count=2, log=interrupt_after_fifth_trial)
    assert count_pretrained_models(workspace) == 2
    report, results = run_small_study("ablation", workspace, seed_count=2)
    assert count_pretrained_models(workspace) == 4 * 2
    assert count_runs_by_study(workspace) == {"ablation": 4 * 3 * 2}
    assert results.groupby("shots")["queries"].max().to_dict() == {1: 84, 2: 72, 5: 36}
    accuracies = results.query("loss == 'AM-Softmax' and shots == 1")["finetuned.novel_top1"]
    assert f"{accuracies.mean():.2f} ± {accuracies.std():.2f}" in report

    shutil.rmtree(workspace.cache)
    assert run_small_study("ablation", workspace, seed_count=2)[0] == report
    assert count_pretrained_models(workspace) == 0


def test_sensitivity_plots_four_sweeps(workspace):
    report, results = run_small_study("sensitivity", workspace)
    assert results.groupby("setting").size().tolist() == [5] * 4
    assert count_pretrained_models(workspace) == 9
    assert "](sensitivity.png)" in report
    assert (workspace.studies / "sensitivity.png").read_bytes().startswith(b"\x89PNG")


def test_hallucination_study_limits_shots_to_class_size(workspace, monkeypatch):
    monkeypatch.setitem(hallucination.SETTINGS, "finetune.max_steps", 5)
    report, results = run_small_study("hallucination", workspace)
    assert sorted(set(results["shots"])) == [1, 2, 5]
    assert (len(results), count_pretrained_models(workspace)) == (4 * 2 * 3, 4)
    assert report.count("| Batch SGM + hallucination ") == 6
    assert "| 32.80 " in report


def test_trial_metrics_match_pipeline_metrics(workspace):
    sections = {"split": {"shots": 1}, "pretrain": {"epochs": 1}}
    params = make_params(**sections)
    executor = TrialExecutor(workspace)
    trial_metrics = executor.run_trial(executor.get_index(params), params)["metrics"]
    run_stages_without_plots(workspace, **sections)
    pipeline_metrics = read_metrics(workspace)
    for key in ("classes", "queries", "imprinted", "finetuned"):
        assert trial_metrics[key] == pipeline_metrics[key]


def test_rank_settings_cross_validates_support_set_without_base_or_val_classes(workspace):
    for role in ("base", "val"):
        shutil.rmtree(workspace.data / role)
    params, grid = make_params(**FROZEN_PARAMS), {"pretrain.embedding_dim": [2, 64]}
    table = rank_settings(workspace, params, grid, "novel_top1", 1, print)
    assert [line.split("|")[1].strip() for line in table.splitlines()[2:]] == ["64", "2"]
    # Of each of the 12 classes' 8 images, the pipeline's query is not used.
    query_counts = query_store(workspace, "select value from metrics where key = 'queries'")
    assert max(query_counts) == (12 * 7,)

    with pytest.raises(HffslError, match="two different support images"):
        rank_settings(workspace, make_params(split={"shots": 1}), grid, "novel_top1", 1, print)


def test_rank_settings_scores_val_classes_and_continues_after_divergence(workspace):
    shutil.rmtree(workspace.data / "novel")
    grid = {"pretrain.lr": [1e30, 1e-9, 0.05], "pretrain.optimizer": ["sgd"], "split.shots": [1]}
    table = rank_settings(workspace, make_params(), grid, "harmonic_mean", 1, print)
    rows = [line.split("|")[1:3] for line in table.splitlines()[2:]]
    assert [learning_rate.strip() for learning_rate, _ in rows] == ["0.05", "1e-09", "1e+30"]
    assert rows[-1][1].strip() == "n/a"


def test_run_trials_uses_same_random_roles_for_all_seeds(workspace):
    novel_classes = []

    def record_novel_classes(images):
        novel_classes.append(set(images.query("role == 'novel'")["label"]))
        return images

    params = make_params(split={"roles": "random"}, pretrain={"epochs": 0}, finetune={"epochs": 0})
    executor, trials = TrialExecutor(workspace), [Trial({}, {})]
    results = run_trials(executor, "roles", trials, params, 2, print, record_novel_classes)
    assert novel_classes[0] == novel_classes[1]
    assert results["classes.novel"].tolist() == [len(novel_classes[0])] * 2 == [19, 19]


def test_study_rejects_invalid_input_before_training(workspace):
    with pytest.raises(HffslError, match="expected one of comparison, ablation"):
        run_small_study("table-1", workspace)
    invalid_params = make_params(study={"budget": {"pretrain.steps": 1}})
    with pytest.raises(HffslError, match=r"study\.budget: pretrain\.steps is not a setting"):
        run_study("ablation", workspace, invalid_params, 1, print)
    with pytest.raises(HffslError, match=r"split\.random\.val cannot be tuned"):
        rank_settings(workspace, PARAMS, {"split.random.val": [1, 2]}, "novel_top1", 1, print)
    for file in workspace.data.glob("novel/*/[3-7].png"):
        file.unlink()
    with pytest.raises(HffslError, match="two novel classes of 6 or more images"):
        run_small_study("comparison", workspace)
    shutil.rmtree(workspace.data / "base")
    with pytest.raises(HffslError, match="two base classes of 2 or more"):
        run_small_study("ablation", workspace)
    assert count_pretrained_models(workspace) == 0

"""`hffsl audit`, `hffsl.audit`, and the audit and the report of a pipeline run."""

import io
import json
import shutil

import pandas as pd
import pytest

import hffsl
from hffsl.auditing import pixel_checks
from hffsl.training.embedding_cache import EmbeddingCache
from tests.support.commands import invoke_cli
from tests.support.images import make_drawing
from tests.support.pages import open_offline
from tests.support.workspaces import (
    FROZEN_PARAMS,
    SMALL_PARAMS,
    copy_workspace,
    read_files,
    read_metrics,
    run_stages,
)

WRONG = "data/novel/novel-00/=<b>wrong.png"
EXPECTED = {
    ("label_error", WRONG, "novel-00", "novel-01"),
    ("near_duplicate", "data/novel/novel-02/0.png", "novel-02", "data/novel/novel-02/copy.jpg"),
    ("near_duplicate", "data/novel/novel-03/0.png", "novel-03", "data/novel/novel-04/same.png"),
    ("duplicate_class", "", "novel-05", "twin"),
}


def plant_faults(workspace):
    novel = workspace.data / "novel"
    make_drawing("novel-01", 50).save(workspace.root / WRONG)
    larger = make_drawing("novel-02", 0).resize((120, 120))
    larger.save(novel / "novel-02/copy.jpg")
    shutil.copy(novel / "novel-03/0.png", novel / "novel-04/same.png")
    (novel / "twin").mkdir()
    for index in range(50, 110):
        make_drawing("novel-05", index).save(
            novel / f"{'twin' if index % 2 else 'novel-05'}/{index}.png"
        )
    for index in range(8):
        make_drawing("absent", index).save(novel / f"novel-06/other-{index}.png")


def assert_has_planted_faults(findings):
    assert [*findings.columns] == ["kind", "file", "label", "other", "score"]
    assert {*findings.iloc[:, :4].itertuples(index=False, name=None)} >= EXPECTED
    assert findings.loc[findings["kind"] == "mixed_class", "label"].tolist() == ["novel-06"]
    assert len(findings) <= 20  # Of 390 images.
    assert all(x["score"].is_monotonic_decreasing for _, x in findings.groupby("kind"))


def read_findings(source):
    return pd.read_csv(source, keep_default_na=False)


@pytest.fixture(scope="module")
def audited(trained_template, tmp_path_factory):
    """The faults were planted after training, and then the pipeline has run again."""
    workspace = copy_workspace(trained_template, tmp_path_factory.mktemp("audit") / "shop")
    plant_faults(workspace)
    messages = run_stages(workspace, ["validate", "split", "imprint", "finetune", "evaluate"])
    assert "audit: " in messages["evaluate"]
    return workspace


def test_pipeline_reports_planted_faults(audited):
    assert_has_planted_faults(read_findings(audited.findings))


def test_command_equals_pipeline_and_uses_only_caches(audited, monkeypatch):
    monkeypatch.delattr(EmbeddingCache, "_compute_missing")
    monkeypatch.delattr(pixel_checks, "create_worker_pool")
    assert (
        invoke_cli(audited.root, "audit", "--format", "csv").stdout == audited.findings.read_text()
    )
    lines = invoke_cli(audited.root, "audit", "--format", "jsonl").stdout.splitlines()
    assert pd.DataFrame(map(json.loads, lines)).equals(read_findings(audited.findings))
    assert WRONG in invoke_cli(audited.root, "audit").stdout


def test_command_audits_current_data_and_changes_only_caches(trained_workspace):
    def read_state():
        files = read_files(trained_workspace.root)
        return {name: content for name, content in files.items() if not name.startswith(".cache")}

    plant_faults(trained_workspace)
    state = read_state()
    output = invoke_cli(trained_workspace.root, "audit", "--format", "csv").stdout
    assert_has_planted_faults(read_findings(io.StringIO(output)))
    assert read_state() == state


def test_python_audit_names_files_as_caller_does(audited, monkeypatch):
    monkeypatch.chdir(audited.root)
    with pytest.warns(UserWarning, match="same.png is not used"):
        assert_has_planted_faults(hffsl.audit("data", "glyphs", SMALL_PARAMS))


def test_run_report_shows_findings_offline(audited, browser):
    text = open_offline(browser, audited.report)
    for expected in (WRONG, "novel-00 → novel-01", "novel-05 = twin", "Would more images help?"):
        assert expected in text
    assert all(label in text for label in hffsl.load(audited.candidate).classes)


def test_learning_curve_rises_to_cross_validated_accuracy(workspace, monkeypatch):
    monkeypatch.setattr("hffsl.evaluation.learning_curve.MIN_QUERY_COUNT", 10**6)
    run_stages(workspace, **FROZEN_PARAMS | {"pretrain": {"epochs": 0, "embedding_dim": 16}})
    curve, validation = (
        pd.read_csv(workspace.learning_curve),
        read_metrics(workspace)["cross_validation"],
    )
    assert curve["shots"].tolist()[:-1] == [1, 2, 4]
    assert set(curve["queries"]) == {validation["images"]}
    assert (
        curve["top1"].iloc[0] < curve["top1"].iloc[-1] == pytest.approx(validation["top1"], abs=2)
    )


@pytest.mark.parametrize("image_count", [1, 2])
def test_smallest_datasets_get_report(image_count, workspace):
    shutil.rmtree(workspace.data)
    for label in ("a", "b"):
        (workspace.data / label).mkdir(parents=True)
        for index in range(image_count):
            make_drawing(label, index).save(workspace.data / label / f"{index}.png")
    run_stages(workspace, **FROZEN_PARAMS)
    assert ("No image could be held out" in workspace.report.read_text()) == (image_count == 1)
    assert read_findings(workspace.findings).empty

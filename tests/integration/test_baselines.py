"""Each baseline through the stages, prediction, ONNX export and `add_classes`."""

import shutil

import numpy as np
import pandas as pd
import pytest

import hffsl
from hffsl.data.split import select_served
from hffsl.export.onnx import write_onnx_graph
from hffsl.inference.backends.onnx_runtime import OnnxClassifier
from hffsl.models.heads.baselines import BASELINES
from hffsl.pipeline.artifacts import open_dataset
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.tasks import score_task
from tests.support.images import make_drawing
from tests.support.workspaces import read_metrics, read_samples, run_stages

PRETRAIN_PARAMS = {
    "epochs": 3,
    "embedding_dim": 8,
    "head_lr": 0.003,
    "choose_epoch": True,
    "episode": {"confusable": True},
}


@pytest.mark.parametrize("method", BASELINES)
def test_baseline_predictions_match_evaluation_scores(method, workspace):
    def list_files(samples):
        return [workspace.root / file for file in samples["file"]]

    def compute_accuracy(model, queries):
        labels = [prediction.label for prediction in model.predict(list_files(queries))]
        return 100 * (queries["label"] == labels).mean()

    messages = run_stages(
        workspace,
        split={"shots": 2},
        pretrain=PRETRAIN_PARAMS | {"method": method},
        imprint={"views": "mirror"},
    )
    assert messages["finetune"] == "no training"
    assert pd.read_csv(workspace.pretrain_curve)["loss"].diff().sum() < 0

    model, metrics = hffsl.load(workspace.candidate), read_metrics(workspace)["finetuned"]
    samples = read_samples(workspace)
    novel_queries = samples.query("role == 'novel' and query")
    joint_accuracy = compute_accuracy(model, novel_queries)
    assert 15 < metrics["joint_novel_top1"] == pytest.approx(joint_accuracy, abs=0.01)

    # Two scoring functions can agree on every label, so the scores are compared too.
    cache = EmbeddingCache(open_dataset(workspace), model.network)
    task, _ = score_task(model, cache, select_served(samples))
    predictions = model.predict(list_files(select_served(samples).query("query")))
    expected = np.maximum(task.scores.positive_scores, task.scores.negative_scores[:, 0])
    assert [p.familiarity for p in predictions] == pytest.approx(expected, rel=1e-3, abs=1e-4)

    files = list_files(novel_queries)
    assert np.linalg.norm(model.embed(files), axis=1) == pytest.approx(1)
    write_onnx_graph(model, workspace.root / "model.onnx")
    onnx_scores = [p.score for p in OnnxClassifier(workspace.root / "model.onnx").predict(files)]
    assert onnx_scores == pytest.approx([p.score for p in model.predict(files)], rel=1e-2)

    model.remove_classes(model.classes)
    for label, support in samples.query("role == 'novel' and not query").groupby("label"):
        model.add_classes({label: list_files(support)})
    assert metrics["novel_top1"] == pytest.approx(compute_accuracy(model, novel_queries), abs=0.01)
    nine_images = [make_drawing("many", index) for index in range(9)]
    model.add_classes({"one": make_drawing("one", 0), "many": nine_images})
    assert model.head.weights.shape == (14, 9, 16)


def test_baseline_without_base_classes_raises(workspace):
    shutil.rmtree(workspace.data / "base")
    with pytest.raises(hffsl.HffslError, match="pn needs two base classes"):
        run_stages(workspace, pretrain={"method": "pn"})

"""Settings without effect: the rules that find them, and the pipeline's warnings."""

import shutil
import warnings

import pytest

import hffsl
from hffsl.config.effects import describe_unused_settings
from hffsl.config.io import apply_overrides, load_preset
from hffsl.evaluation.evaluator import evaluate
from tests.support.images import write_dataset
from tests.support.models import save_timm_model
from tests.support.pipelines import configure_workspace, reproduce
from tests.support.workspaces import read_files

# For each key that can be unused, a value that differs from that of every configuration below.
TRAINING_ALTERNATIVES = {
    "epochs": 5,
    "max_steps": 1,
    "batch_size": 6,
    "optimizer": "sgd",
    "lr": 0.007,
    "head_lr": 0.07,
    "margin": 0.35,
    "gor": 30,
    "frozen": 0.4,
    "class_poses": "turns",
    "augment.rotate": 40,
    "augment.scale": 0.4,
    "augment.shear": 0.4,
    "augment.shift": 0.3,
    "augment.elastic": 0.1,
}
ALTERNATIVES = {
    **{f"pretrain.{key}": value for key, value in TRAINING_ALTERNATIVES.items()},
    **{f"finetune.{key}": value for key, value in TRAINING_ALTERNATIVES.items()},
    "split.wordnet.base": "n02084071",
    "split.wordnet.novel": "n04398044",
    "split.random.base": 1,
    "split.random.novel": 2,
    "split.random.val": 3,
    "pretrain.width": 12,
    "pretrain.embedding_dim": 6,
    "pretrain.shrink": "l2",
    "pretrain.shrink_weight": 0.7,
    "pretrain.episode.shots": 2,
    "pretrain.episode.queries": 2,
    "imprint.base_weights": "learned",
    "imprint.network": "fast",
    "finetune.tune": "weights",
    "finetune.replay": 3,
    "finetune.touch_up_steps": 1,
    "finetune.touch_up_lr_factor": 0.5,
    "pretrain.pooling": "center",
    "finetune.start": "random",
    "finetune.hallucinate.count": 9,
    "finetune.hallucinate.centroids": 2,
    "finetune.hallucinate.pairs": 5,
    "finetune.hallucinate.steps": 2,
    "finetune.hallucinate.mse_weight": 1,
}
SMALL_OVERRIDES = {"image.size": 32, "pretrain.max_steps": 4, "finetune.max_steps": 4}


def change_unused_settings(params, has_base_classes):
    """Return a new value for each unused key, unless the schema rejects that value."""
    changes = {}
    for key, value in params.get_model_settings().items():
        if describe_unused_settings(params, [key], has_base_classes):
            change = {key: not value if isinstance(value, bool) else ALTERNATIVES[key]}
            assert change[key] != value
            try:
                apply_overrides(params, changes | change)
            except hffsl.HffslError:
                continue
            changes |= change
    return changes


@pytest.mark.parametrize(
    ("preset", "overrides", "has_base_classes", "expected_key"),
    [
        ("glyphs", {}, True, "pretrain.episode.shots"),
        ("glyphs", {}, False, "pretrain.frozen"),
        ("photos", {"pretrain.backbone": "./backbone"}, False, "pretrain.embedding_dim"),
        ("photos", {"pretrain.backbone": "./backbone"}, True, "finetune.gor"),
        ("glyphs", {"pretrain.method": "pn"}, True, "finetune.epochs"),
        ("glyphs", {"pretrain.method": "cross-entropy"}, True, "finetune.margin"),
        ("glyphs", {"pretrain.epochs": 0}, True, "imprint.base_weights"),
        ("glyphs", {"finetune.epochs": 0}, True, "finetune.tune"),
    ],
)
def test_changing_all_unused_settings_gives_byte_identical_models(
    preset, overrides, has_base_classes, expected_key, tmp_path, monkeypatch
):
    def fit_models(directory, settings):
        """Return the files of the candidate and of the fine-tuned model, which it may not be."""

        def save_and_evaluate(imprinted, finetuned, *arguments):
            finetuned.save(directory / "finetuned")
            return evaluate(imprinted, finetuned, *arguments)

        monkeypatch.setattr("hffsl.api.evaluate", save_and_evaluate)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            hffsl.fit("data", preset, settings).save(directory / "candidate")
        return read_files(directory)

    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", 4 * has_base_classes, novel_count=4, val_count=2)
    save_timm_model(tmp_path / "backbone", "test_convnext")
    overrides = SMALL_OVERRIDES | overrides
    changes = change_unused_settings(
        apply_overrides(load_preset(preset), overrides), has_base_classes
    )
    assert expected_key in changes

    expected = fit_models(tmp_path / "original", overrides)
    actual = fit_models(tmp_path / "changed", overrides | changes)
    assert [name for name in expected | actual if actual[name] != expected[name]] == []


def test_repro_warns_once_of_changed_key_without_effect(dvc_workspace):
    configure_workspace(dvc_workspace, finetune={"hallucinate": {"steps": 7}, "head_lr": 0.004})
    result = reproduce(dvc_workspace, "finetune")
    assert result.warnings == [
        "finetune.hallucinate.steps has no effect with finetune.tune: network"
    ]

    configure_workspace(dvc_workspace, finetune={"hallucinate": {"steps": 7}, "head_lr": 0.005})
    result = reproduce(dvc_workspace, "finetune")
    assert (result.stages, result.warnings) == (["finetune"], [])


def test_first_repro_warns_of_changes_since_commit_without_base_classes(dvc_workspace):
    dvc_workspace.lock_file.unlink()
    shutil.rmtree(dvc_workspace.data / "base")
    configure_workspace(
        dvc_workspace, split={"random": {"val": 1}}, pretrain={"lr": 0.5, "width": 4}
    )
    assert reproduce(dvc_workspace, "imprint").warnings == [
        "split.random.val has no effect with split.roles: folders",
        "pretrain.lr has no effect without base classes",
    ]

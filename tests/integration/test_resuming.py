"""Resuming an interrupted training stage from its checkpoint."""

import pytest

from hffsl.utils.hashing import hash_directory
from tests.support.images import write_class
from tests.support.workspaces import interrupt_training, list_stages_through, run_stages

THREE_EPOCHS = {"epochs": 3}


@pytest.mark.parametrize(
    ("stage", "overrides"),
    [
        ("pretrain", {}),
        ("pretrain", {"choose_epoch": True, "optimizer": "sgd", "lr": 0.01}),
        ("pretrain", {"method": "cross-entropy", "balance": True}),
        ("pretrain", {"method": "pn", "episode": {"confusable": True}}),
        ("finetune", {"restrain": True}),
        ("finetune", {"tune": "weights"}),
    ],
)
def test_resumed_training_matches_uninterrupted_weights(stage, overrides, workspace):
    sections = {"pretrain": THREE_EPOCHS} | {stage: THREE_EPOCHS | overrides}
    run_stages(workspace, list_stages_through(stage), **sections)
    model_directory = workspace.pretrained if stage == "pretrain" else workspace.finetuned
    curve_file = getattr(workspace, f"{stage}_curve")
    expected = hash_directory(model_directory), curve_file.read_text()

    interrupt_training(workspace, stage, **sections)
    assert "resumed after 5" in run_stages(workspace, [stage], **sections)[stage]
    assert (hash_directory(model_directory), curve_file.read_text()) == expected
    assert not any((workspace.cache / "checkpoints").iterdir())


def test_checkpoint_is_ignored_after_stage_params_or_data_change(workspace):
    def is_resumed(stages, **sections):
        messages = run_stages(workspace, stages, **{"pretrain": THREE_EPOCHS} | sections)
        return "resumed" in messages[stages[-1]]

    run_stages(workspace, list_stages_through("imprint"), pretrain=THREE_EPOCHS)
    interrupt_training(workspace, "finetune", finetune=THREE_EPOCHS)
    assert not is_resumed(["finetune"], finetune=THREE_EPOCHS | {"lr": 0.01})
    write_class(workspace.data / "novel", "novel-00", image_count=9)
    assert not is_resumed(list_stages_through("finetune"), finetune=THREE_EPOCHS)

    interrupt_training(workspace, "pretrain", pretrain=THREE_EPOCHS)
    assert not is_resumed(["pretrain"], pretrain=THREE_EPOCHS | {"margin": 0.2})
    assert is_resumed(["pretrain"], finetune={"lr": 0.5})
    interrupt_training(workspace, "pretrain", pretrain=THREE_EPOCHS)
    write_class(workspace.data / "base", "base-00", image_count=9)
    assert not is_resumed(list_stages_through("pretrain"))

import math

import numpy as np
import pytest
import torch

from hffsl.training import callbacks
from hffsl.training.callbacks import BestEpoch, Checkpoint
from hffsl.training.trainer import Callback
from tests.support.models import train_network


class EventRecorder(Callback):
    """Records each hook with its step, and the class weights after each step."""

    def __init__(self):
        self.events, self.weights = [], {}

    def on_train_start(self, trainer):
        self.events.append(("start", trainer.step))

    def on_step_end(self, trainer):
        self.events.append(("step", trainer.step))
        self.weights[trainer.step] = trainer.objective.weights.detach()

    def on_train_end(self, trainer):
        self.events.append(("end", trainer.step))
        self.weights["end"] = trainer.objective.weights.detach()


class Interrupter(Callback):
    """Raises InterruptedError after `step`."""

    def __init__(self, step):
        self._step = step

    def on_step_end(self, trainer):
        if trainer.step == self._step:
            raise InterruptedError


def test_trainer_calls_hooks_in_order_without_changing_result():
    recorder = EventRecorder()
    embeddings, _ = train_network(callbacks=[recorder], max_steps=3)
    assert recorder.events == [("start", 0), ("step", 1), ("step", 2), ("step", 3), ("end", 3)]
    assert np.array_equal(embeddings, train_network(max_steps=3)[0])


def test_trainer_calls_no_hook_without_steps():
    recorder = EventRecorder()
    assert train_network(callbacks=[recorder], epochs=0)[1] == recorder.events == []


@pytest.mark.parametrize(("val_scores", "best_step"), [([10, 30, 20], 4), ([10, 30, 30], 6)])
def test_best_epoch_restores_last_best_weights_and_records_scores(val_scores, best_step):
    recorder, best_epoch = EventRecorder(), BestEpoch(iter(val_scores).__next__)
    embeddings, curve = train_network(callbacks=[best_epoch, recorder], epochs=3)
    recorded = [(point["step"], point["val_top1"]) for point in curve if "val_top1" in point]
    assert recorded == list(zip([2, 4, 6], val_scores, strict=True))
    assert torch.equal(recorder.weights["end"], recorder.weights[best_step])
    assert np.array_equal(embeddings, train_network(epochs=3)[0]) == (best_step == 6)


def test_best_epoch_limits_validation_count_and_validates_last_step(monkeypatch):
    monkeypatch.setattr(callbacks, "MAX_VALIDATION_COUNT", 2)
    _, curve = train_network(callbacks=[BestEpoch(lambda: 0)], epochs=5)
    assert [point["step"] for point in curve if "val_top1" in point] == [6, 10]


@pytest.mark.parametrize("saved_step", [2, 3], ids=["between epochs", "within epoch"])
def test_checkpoint_resumes_weights_curve_and_callback_state(saved_step, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "MAX_SAVE_TIME_FRACTION", math.inf)

    def train_with_scores(val_scores, last_step, file_name):
        checkpoint = Checkpoint(tmp_path / file_name, interval_seconds=0)
        hooks = [Interrupter(last_step), BestEpoch(iter(val_scores).__next__), checkpoint]
        return *train_network(callbacks=hooks, epochs=3), checkpoint.resumed_step

    # The best epoch precedes the interruption, so only the checkpoint has its weights.
    expected_embeddings, expected_curve, _ = train_with_scores([30, 10, 20], None, "reference.pt")
    with pytest.raises(InterruptedError):
        train_with_scores([30], saved_step + 1, "state.pt")
    embeddings, curve, resumed_step = train_with_scores([10, 20], None, "state.pt")
    assert (resumed_step, curve) == (saved_step, expected_curve)
    assert np.array_equal(embeddings, expected_embeddings)


def test_checkpoint_saves_nothing_before_interval_elapses(tmp_path):
    train_network(callbacks=[Checkpoint(tmp_path / "state.pt", interval_seconds=3600)], max_steps=3)
    assert not any(tmp_path.iterdir())

"""Trainer callbacks: checkpoints, the curve as a file, and the selection of the best epoch."""

import io
import json
import math
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from hffsl.training.distributed import is_main_process
from hffsl.training.trainer import Callback, Trainer
from hffsl.utils.files import write_atomic

# A large model is saved less often, so that saving takes at most about this fraction of the time.
MAX_SAVE_TIME_FRACTION = 0.05
MAX_VALIDATION_COUNT = 20
CURVE_WRITE_SECONDS = 1


class Checkpoint(Callback):
    """Saves the training state to `file` every `interval_seconds`, and resumes from it.

    The caller must give each distinct training its own `file`, and list this callback last.
    """

    def __init__(self, file: Path, interval_seconds: float) -> None:
        self._file, self._interval_seconds = file, interval_seconds
        self._next_save_time = time.monotonic() + interval_seconds
        self.resumed_step = 0

    def on_train_start(self, trainer: Trainer) -> None:
        if self._file.exists():
            state = torch.load(self._file, map_location="cpu", weights_only=True)
            trainer.load_state_dict(state)
            torch.set_rng_state(state["rng"])
            if trainer.device.type != "cpu":
                torch.get_device_module(trainer.device).set_rng_state(state["device_rng"])
            self.resumed_step = trainer.step

    def on_step_end(self, trainer: Trainer) -> None:
        start = time.monotonic()
        if (
            start < self._next_save_time
            or trainer.step == trainer.step_count
            or not is_main_process()
        ):
            return
        state, content = trainer.state_dict() | {"rng": torch.get_rng_state()}, io.BytesIO()
        if trainer.device.type != "cpu":
            state["device_rng"] = torch.get_device_module(trainer.device).get_rng_state()
        torch.save(state, content)
        write_atomic(self._file, content.getbuffer())
        min_interval = (time.monotonic() - start) / MAX_SAVE_TIME_FRACTION
        self._next_save_time = start + max(self._interval_seconds, min_interval)


class CurveWriter(Callback):
    """Writes {the trainer's name: its curve so far} to `file` as JSON, for another process."""

    def __init__(self, file: Path) -> None:
        self._file, self._point_count, self._next_write_time = file, 0, 0.0

    def on_step_end(self, trainer: Trainer) -> None:
        is_due = len(trainer.curve) > self._point_count and time.monotonic() > self._next_write_time
        if is_due and is_main_process():
            write_atomic(self._file, json.dumps({trainer.name: trainer.curve}))
            self._point_count = len(trainer.curve)
            self._next_write_time = time.monotonic() + CURVE_WRITE_SECONDS


class BestEpoch(Callback):
    """Records `compute_top1` as `val_top1`, and ends with the best weights. Later ones win ties."""

    def __init__(self, compute_top1: Callable[[], float]) -> None:
        self._compute_top1 = compute_top1
        self._best: dict[str, Any] = {"top1": -math.inf}

    def on_step_end(self, trainer: Trainer) -> None:
        epoch_steps = trainer.sampler.steps_per_epoch
        interval = epoch_steps * math.ceil(trainer.step_count / epoch_steps / MAX_VALIDATION_COUNT)
        if trainer.step % interval == 0 or trainer.step == trainer.step_count:
            point = trainer.record_point()
            trainer.model.eval()
            point["val_top1"] = top1 = self._compute_top1()
            trainer.model.train()
            if top1 >= self._best["top1"]:
                self._best = {"top1": top1, "weights": deepcopy(trainer.model.state_dict())}

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.model.load_state_dict(self._best["weights"])

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state

"""The training loop of every stage and method."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from hffsl.config.schema import TrainingParams
from hffsl.errors import DivergedError
from hffsl.inference.classifier import Classifier
from hffsl.models.device import enable_autocast, select_autocast_dtype
from hffsl.training import distributed
from hffsl.training.batches import BatchSampler, TrainingSet
from hffsl.training.objectives.base import Objective
from hffsl.training.optimizers import build_optimizers, build_scheduler
from hffsl.utils.progress import create_progress_bar

type Curve = list[dict[str, float]]
"""Each point has its `step`, and the means of the loss terms since the previous point."""

CURVE_POINT_COUNT = 100
# Compilation takes up to a minute, which a shorter training would not recover.
MIN_COMPILED_STEPS = 2000
# The rest of a GPU's free memory is left for the activations.
PRELOAD_MEMORY_FRACTION = 0.25


class TrainingResult(NamedTuple):
    model: Classifier
    curve: Curve
    """Empty if no training was needed."""


class Callback:
    """Hooks into a `Trainer`. A checkpoint includes each callback's state."""

    def on_train_start(self, trainer: "Trainer") -> None: ...

    def on_step_end(self, trainer: "Trainer") -> None: ...

    def on_train_end(self, trainer: "Trainer") -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class Trainer:
    """Trains `network` and the parameters of `objective` in place, on `device`."""

    name: str
    """For the progress bar and error messages."""
    network: nn.Module
    objective: Objective
    training_set: TrainingSet
    sampler: BatchSampler
    params: TrainingParams
    device: torch.device
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        max_steps = self.params.max_steps or sys.maxsize
        self.step_count = min(self.params.epochs * self.sampler.steps_per_epoch, max_steps)
        self.step, self.model = 0, nn.ModuleList([self.network, self.objective])
        self.curve: Curve = []
        self._terms: list[dict[str, Tensor]] = []  # Of the steps since the last point.

    def train(self) -> Curve:
        """Run all steps and return the loss curve. Raise DivergedError for non-finite values."""
        if not self.step_count:
            return []
        self._prepare_training()
        for callback in self.callbacks:
            callback.on_train_start(self)
        is_hidden = not distributed.is_main_process()
        with create_progress_bar(self.name, self.step_count, "steps", self.step, is_hidden) as bar:
            while self.step < self.step_count:
                self.run_step()
                bar.update()
                is_interval_end = len(self._terms) * CURVE_POINT_COUNT >= self.step_count
                if is_interval_end or self.step == self.step_count:
                    bar.set_postfix(loss=f"{self.record_point()['loss']:.3f}", refresh=False)
                for callback in self.callbacks:
                    callback.on_step_end(self)
        for callback in self.callbacks:
            callback.on_train_end(self)
        self.model.eval()
        # Batch norm can keep the loss finite while its running statistics overflow.
        if not all(t.isfinite().all() for t in (*self.model.parameters(), *self.model.buffers())):
            raise self._create_divergence_error("the weights have overflowed")
        if not 0 < (scale := self.objective.scale.item()) < math.inf:
            raise self._create_divergence_error(f"the scale is {scale}")
        return self.curve

    def run_step(self) -> None:
        """Take one optimizer step on the next batch, without synchronizing with the device."""
        indices, device = next(self.sampler), self.device
        shard = distributed.get_local_shard(len(indices))
        inputs, labels = self.training_set.load_batch(indices, shard, self.params.augment, device)
        with enable_autocast(self.objective.dtype, device), distributed.use_per_rank_rng(device):
            features = self._forward(inputs)
        terms = self._compute_loss(distributed.gather_features(features, len(indices)), labels)
        self._scaler.scale(terms["loss"]).backward()
        for optimizer, scheduler in zip(self._optimizers, self._schedulers, strict=True):
            self._scaler.step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        self._scaler.update()
        self._terms.append({name: term.detach() for name, term in terms.items()})
        self.step += 1

    def record_point(self) -> dict[str, float]:
        """Return the curve's point for the current step. Adding it reads values from the device."""
        if pending := self._terms:
            means = torch.stack([torch.stack([*t.values()]) for t in pending]).mean(dim=0).tolist()
            self.curve.append({"step": self.step} | dict(zip(pending[0], means, strict=True)))
            pending.clear()
        if not math.isfinite(loss := self.curve[-1]["loss"]):
            raise self._create_divergence_error(f"the loss is {loss} at step {self.step}")
        return self.curve[-1]

    def state_dict(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in self._get_stateful_parts()]
        return {"parts": parts, "step": self.step, "curve": self.curve, "terms": self._terms}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, part_state in zip(self._get_stateful_parts(), state["parts"], strict=True):
            part.load_state_dict(part_state)
        self.step, self.curve = state["step"], state["curve"]
        self._terms = [{k: v.to(self.device) for k, v in t.items()} for t in state["terms"]]

    def _get_stateful_parts(self) -> list[Any]:
        optimization = [self._scaler, *self._optimizers, *self._schedulers]
        return [self.model, self.sampler, *optimization, *self.callbacks]

    def _prepare_training(self) -> None:
        network, objective, device = self.network, self.objective, self.device
        self.model.to(device).train()
        objective.dtype = select_autocast_dtype(device)
        self._optimizers = build_optimizers(network, objective, self.params)
        self._schedulers = [build_scheduler(opt, self.step_count) for opt in self._optimizers]
        self._scaler = torch.amp.GradScaler(device.type, enabled=objective.dtype == torch.float16)
        self._compute_loss: nn.Module = objective
        if device.type == "cuda":
            max_bytes = PRELOAD_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
            self.training_set = self.training_set.preload(device, max_bytes)
        if should_compile(device, self.step_count):
            # An epoch has at most two batch sizes, so static shapes suffice.
            network = cast("nn.Module", torch.compile(network, dynamic=False))
            if not objective.get_sparse_parameters():  # The compiler has no sparse gradients.
                self._compute_loss = cast("nn.Module", torch.compile(objective, dynamic=False))
        self._forward = distributed.wrap_data_parallel(network, objective)

    def _create_divergence_error(self, symptom: str) -> DivergedError:
        settings = f"{self.name}.lr or {self.name}.head_lr"
        if self.name == "generator":
            settings = "finetune.hallucinate.mse_weight"
        return DivergedError(f"{self.name}: {symptom}; lower {settings}")


def should_compile(device: torch.device, step_count: int) -> bool:
    return device.type == "cuda" and step_count >= MIN_COMPILED_STEPS


def seed_everything(seed: int) -> None:
    """Seed torch's global generators, which are the source of all randomness in training."""
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True

"""Checkpoints of training, keyed by everything that the training depends on."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from hffsl.config.schema import Params
from hffsl.data.cache import evict_stale_caches
from hffsl.models.device import select_device
from hffsl.pipeline.spec import STAGES
from hffsl.training.callbacks import Checkpoint
from hffsl.training.distributed import is_main_process
from hffsl.training.trainer import Curve
from hffsl.utils.hashing import compute_digest
from hffsl.workspace.paths import Workspace


@contextmanager
def open_checkpoint(
    workspace: Workspace, params: Params, stage_name: str, *inputs: bytes | str
) -> Iterator[Checkpoint]:
    """Yield the checkpoint of a stage whose data is identified by `inputs`. Success deletes it."""
    workers, spec = params.workers, STAGES[stage_name]
    runtime = f"{select_device(workers.device)} {workers.processes} {workspace.experiment_name}"
    key = compute_digest([runtime, spec.hash_code(), spec.format_params(params), *inputs])
    directory = workspace.cache / "checkpoints" / key
    yield Checkpoint(directory / "state.pt", workers.checkpoint_seconds)
    if is_main_process() and directory.parent.exists():
        shutil.rmtree(directory, ignore_errors=True)
        evict_stale_caches(directory.parent)


def describe_training(curve: Curve, checkpoint: Checkpoint) -> str:
    """Return the step count, the loss and any selected epoch of `curve` in one line."""
    if not curve:
        return "no training"
    resumed = f" (resumed after {checkpoint.resumed_step:,})" if checkpoint.resumed_step else ""
    first, last = curve[0], curve[-1]
    text = f"{last['step']:,} steps{resumed}, loss {first['loss']:.2f} to {last['loss']:.2f}"
    if validated := [(point["val_top1"], point["step"]) for point in curve if "val_top1" in point]:
        text += "; kept step {1:,}, with val top-1 {0:.2f}%".format(*max(validated))
    return text

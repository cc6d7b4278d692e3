"""Learns the embedding on the base classes."""

from pathlib import Path

import pandas as pd

from hffsl.config.schema import Params
from hffsl.pipeline.artifacts import open_dataset, write_curve
from hffsl.pipeline.checkpoints import describe_training, open_checkpoint
from hffsl.pipeline.spec import StageResult
from hffsl.pipeline.stages.preflight import hash_backbone
from hffsl.training.callbacks import CurveWriter
from hffsl.training.distributed import is_main_process
from hffsl.training.pretrain import pretrain
from hffsl.workspace.paths import Workspace


def run(workspace: Workspace, params: Params) -> StageResult:
    files = (workspace.base_support, workspace.val_samples)
    base, val = map(pd.read_parquet, files)
    dataset = open_dataset(workspace, pd.concat([base.assign(role="base", query=False), val]))
    inputs = (hash_backbone(workspace, params).encode(), *map(Path.read_bytes, files))
    with open_checkpoint(workspace, params, "pretrain", *inputs) as checkpoint:
        callbacks = [CurveWriter(workspace.live_curve), checkpoint]
        model, curve = pretrain(dataset, params, callbacks, workspace.home)
        if is_main_process():
            model.save(workspace.pretrained)
            write_curve(workspace.pretrain_curve, curve)
    if not curve:
        weights = "its published weights" if params.pretrain.pretrained else "random weights"
        return StageResult(f"no training on base classes; the network has {weights}")
    message = f"{base['label'].nunique():,} base classes, {describe_training(curve, checkpoint)}"
    if params.pretrain.choose_epoch and "val_top1" not in curve[-1]:
        message += "; no val queries to choose an epoch by"
    return StageResult(message)

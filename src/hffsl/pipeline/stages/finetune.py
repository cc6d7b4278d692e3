"""Tunes the network, or the class weights alone, on the novel support images."""

from hffsl.config.schema import Params
from hffsl.inference.classifier import Classifier
from hffsl.pipeline.artifacts import open_dataset, write_curve
from hffsl.pipeline.checkpoints import describe_training, open_checkpoint
from hffsl.pipeline.spec import StageResult
from hffsl.training.callbacks import CurveWriter
from hffsl.training.distributed import is_main_process
from hffsl.training.finetune import finetune
from hffsl.utils.hashing import hash_directory
from hffsl.workspace.paths import Workspace


def run(workspace: Workspace, params: Params) -> StageResult:
    imprinted = Classifier.load(workspace.imprinted, params.workers.device)
    inputs = (hash_directory(workspace.imprinted), workspace.split.read_bytes())
    with open_checkpoint(workspace, params, "finetune", *inputs) as checkpoint:
        callbacks = [CurveWriter(workspace.live_curve), checkpoint]
        model, curve = finetune(imprinted, open_dataset(workspace), params, callbacks)
        if is_main_process():
            network_from = workspace.imprinted if model.network is imprinted.network else None
            model.save(workspace.finetuned, network_from=network_from)
            write_curve(workspace.finetune_curve, curve)
    return StageResult(describe_training(curve, checkpoint))

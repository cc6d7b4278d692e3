"""One training step per case. torchrun runs this module in each rank."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch

from hffsl.config.schema import PretrainParams
from hffsl.imaging.decode import Preprocessing
from hffsl.models.heads.baselines import BASELINES
from hffsl.models.network import Architecture
from hffsl.models.torch_network import TorchNetwork
from hffsl.pipeline.launcher import join_process_group
from hffsl.training.batches import BatchSampler, TrainingSet
from hffsl.training.distributed import use_per_rank_rng
from hffsl.training.objectives.classification import OBJECTIVES
from hffsl.training.objectives.episodic import EpisodicObjective
from hffsl.training.trainer import Trainer
from tests.support.models import CPU

# Name: the pretraining settings and the batch size.
CASES = {
    "even batch": ({"gor": 50}, 24),
    "odd batch": ({"gor": 50}, 23),
    "batch too small to shard": ({"gor": 50}, 3),
    "linear head": ({"method": "cross-entropy", "shrink": "batch-sgm"}, 24),
    "episode": ({"method": "pn", "batch_size": 24}, 24),
}


def set_eval_mode(module, _inputs):
    module.eval()


def compute_gradients(settings, batch_size):
    """Return the loss terms, the gradients, and the batch sizes that the network received."""
    torch.manual_seed(0)
    params, labels = PretrainParams(epochs=1, **settings), np.arange(24) // 2
    pixels = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 1), dtype=np.uint8)
    read_rows = torch.from_numpy(pixels).__getitem__
    training_set = TrainingSet(read_rows, np.arange(24), labels, np.zeros(24, int))
    network = TorchNetwork(
        Architecture("compact", 4, 16), Preprocessing(16, color=False, fit="pad")
    )
    # In eval mode, batch norm does not depend on the shard.
    network.register_forward_pre_hook(set_eval_mode)
    shard_sizes = []
    network.register_forward_hook(lambda _, inputs, __: shard_sizes.append(len(inputs[0])))
    if params.method in OBJECTIVES:
        objective = OBJECTIVES[params.method](torch.randn(12, 16), 16, params)
    else:
        objective = EpisodicObjective(BASELINES[params.method](16, 5), labels, params)
    sampler = BatchSampler(1, lambda: [np.arange(batch_size)])
    trainer = Trainer("pretrain", network, objective, training_set, sampler, params, CPU)
    with (
        patch("hffsl.training.trainer.select_autocast_dtype", return_value=torch.float32),
        # Without an optimizer, the gradients remain after the step.
        patch("hffsl.training.trainer.build_optimizers", return_value=[]),
    ):
        [terms] = trainer.train()
    parameters = (*network.parameters(), *objective.parameters())
    return terms, [parameter.grad for parameter in parameters], shard_sizes


def write_rank_report(directory):
    join_process_group(directory, CPU)
    rank = torch.distributed.get_rank()
    report = {name: compute_gradients(*case) for name, case in CASES.items()}
    with use_per_rank_rng(CPU):
        report["rank sample"] = torch.rand(9 + rank)[0].item()
    report["shared sample"] = torch.rand(()).item()
    report["listen addresses"] = [
        connection.laddr.ip
        for process in (psutil.Process(), psutil.Process().parent())
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    torch.save(report, directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    write_rank_report(Path(sys.argv[1]))

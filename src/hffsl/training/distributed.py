"""Data-parallel training. In a single process, these functions have no effect.

Every process samples the same batch, and runs the network on its shard. The loss is computed on
the full batch, as GOR and episodes need.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


def is_main_process() -> bool:
    """Return whether this is rank zero, the only process that writes files."""
    return not distributed.is_initialized() or distributed.get_rank() == 0


def wrap_data_parallel(network: nn.Module, objective: nn.Module) -> nn.Module:
    """Return `network` wrapped so that its gradients are averaged over the processes.

    The objective needs no averaging: it sees the full batch in each process.
    """
    if not distributed.is_initialized():
        return network
    for tensor in objective.parameters():
        distributed.broadcast(tensor.data, src=0)
    # A static graph may have weights that get no gradient, such as Inception's auxiliary outputs.
    return DistributedDataParallel(network, forward_sync_buffers=False, static_graph=True)


def get_local_shard(count: int) -> slice:
    """Return this process's slice of `count` rows: all, if shards are too small for batch norm."""
    if not distributed.is_initialized() or count < 2 * distributed.get_world_size():
        return slice(0, count)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return slice(count * rank // size, count * (rank + 1) // size)


def gather_features(features: Tensor, count: int) -> Tensor:
    """Return the (count, d) features of the full batch, from the local shard's `features`."""
    if len(features) == count:
        return features
    gathered, shard = features.new_zeros(count, features.shape[1]), get_local_shard(count)
    gathered[shard] = features.detach()
    distributed.all_reduce(gathered)
    # This adds zero, with a gradient that makes the mean over the processes their sum.
    gathered[shard] += distributed.get_world_size() * (features - features.detach())
    return gathered


@contextmanager
def use_per_rank_rng(device: torch.device) -> Iterator[None]:
    """Give dropout a per-rank RNG, without desynchronizing the RNG that samples batches."""
    if not distributed.is_initialized():
        yield
        return
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(int(torch.randint(2**62, ())) + distributed.get_rank())
        yield

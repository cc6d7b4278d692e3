"""Runs a training stage with torchrun, in several processes that each execute this module."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import distributed
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main as torchrun

from hffsl.config.io import read_params
from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.models.device import find_usable_cuda_indices, select_device
from hffsl.pipeline.runner import run_in_process
from hffsl.pipeline.spec import StageResult
from hffsl.utils.environment import LOOPBACK, apply_environment_defaults, configure_allocator
from hffsl.workspace.paths import Workspace

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def launch_stage(stage_name: str, workspace: Workspace, params: Params) -> StageResult:
    """Run `stage_name` in `params.workers.processes` processes, and return rank zero's result."""
    world_size = _get_world_size(params)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // world_size)))
    with TemporaryDirectory() as run_directory:
        arguments = ("-m", __name__, stage_name, str(workspace.root), str(os.getpid()))
        try:
            start_processes(world_size, Path(run_directory), *arguments)
        except SignalException as error:  # torchrun has terminated its processes.
            raise KeyboardInterrupt from error
        except ChildFailedError as error:
            # The first error is the root cause: the other ranks fail because a peer has exited.
            rank, failure = error.get_first_failure()
            error_files = sorted(Path(run_directory).glob("error-*"), key=os.path.getmtime)
            if error_files and failure.exitcode != -signal.SIGKILL:
                raise HffslError(error_files[0].read_text("utf-8")) from error
            cause = f"process {rank} exited with code {failure.exitcode}"
            raise HffslError(f"{stage_name}: {cause}, possibly out of memory") from error
        return StageResult(Path(run_directory, "message-0").read_text("utf-8"))


def start_processes(world_size: int, run_directory: Path, *arguments: str) -> None:
    """Run `python ARGUMENTS RUN_DIRECTORY` in `world_size` processes, and wait for them.

    Each process must pass its last argument to `join_process_group`.
    """
    # The rendezvous uses files, because torchrun's TCP store would listen on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={LOOPBACK}"]
    options += [f"--rdzv-endpoint={run_directory / 'agent'}", f"--log-dir={run_directory}"]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    torchrun([f"--nproc-per-node={world_size}", *options, *arguments, str(run_directory)])


def join_process_group(run_directory: Path, device: torch.device) -> None:
    """Initialize the process group for the type of `device`, through a file in `run_directory`."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device.type == "cuda":
        torch.cuda.set_device(find_usable_cuda_indices()[rank])
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store_uri = (run_directory / "group").as_uri()
    distributed.init_process_group(backend, store_uri, rank=rank, world_size=world_size)


def _get_world_size(params: Params) -> int:
    """Return `params.workers.processes`, or raise if it exceeds the number of usable GPUs."""
    world_size, device_type = params.workers.processes, select_device(params.workers.device).type
    gpu_count = len(find_usable_cuda_indices()) if device_type == "cuda" else 1
    if device_type != "cpu" and world_size > gpu_count:
        cause = f"the number of GPUs that torch can use is {gpu_count}"
        raise HffslError(f"params.yaml: workers.processes is {world_size}, but {cause}")
    return world_size


def _exit_with_parent(parent_pid: int) -> None:
    """torchrun starts each process in a new session, which a signal to the stage does not reach."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)


def _run_rank(stage_name: str, workspace: Workspace, run_directory: Path) -> None:
    configure_allocator()
    rank, params = os.environ["RANK"], read_params(workspace.params_file)
    try:
        join_process_group(run_directory, select_device(params.workers.device))
        result = run_in_process(stage_name, workspace, params)
    except Exception as error:
        message = str(error) if isinstance(error, HffslError) else traceback.format_exc()
        (run_directory / f"error-{rank}").write_text(message, "utf-8")
        raise SystemExit(1) from error
    (run_directory / f"message-{rank}").write_text(result.message, "utf-8")
    distributed.destroy_process_group()


if __name__ == "__main__":
    apply_environment_defaults()
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[3])], daemon=True).start()
    _run_rank(sys.argv[1], Workspace(Path(sys.argv[2])), Path(sys.argv[4]))

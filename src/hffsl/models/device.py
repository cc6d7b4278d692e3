"""Device, precision and thread selection."""

import platform
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from hffsl.errors import HffslError
from hffsl.utils.concurrency import THREAD_COUNT

CUDA_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")

# Stored on torch, so that the copies of this module that pyfunc models bundle share one lock.
_mps_lock = vars(torch.mps).setdefault("hffsl_lock", threading.RLock())
_tf32_lock = threading.RLock()


def select_device(requested: str = "auto") -> torch.device:
    """Return the device for `requested`, which is the setting workers.device."""
    if requested in ("auto", "cuda") and (indices := find_usable_cuda_indices()):
        is_current_usable = torch.cuda.current_device() in indices
        return torch.device("cuda") if is_current_usable else torch.device("cuda", indices[0])
    if requested in ("auto", "mps") and torch.mps.is_available():
        return torch.device("mps")
    if requested in ("auto", "cpu"):
        return torch.device("cpu")
    cause = f"finds no such device on {platform.node()}"
    if requested == "cuda" and torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(0)
        cause = (
            f"has no kernels for {torch.cuda.get_device_name(0)} (compute capability "
            f"{major}.{minor}), only for {', '.join(torch.cuda.get_arch_list())}; install a "
            "torch build that supports this GPU, or set workers.device to cpu"
        )
    raise HffslError(f"workers.device is {requested}, but torch {torch.__version__} {cause}")


def find_usable_cuda_indices() -> list[int]:
    """Return the indices of the CUDA devices for which the installed torch has kernels."""
    if not torch.cuda.is_available():
        return []
    names = torch.cuda.get_arch_list() or ["unknown"]
    devices = enumerate(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    return [i for i, capability in devices if any(_is_compatible(n, capability) for n in names)]


def _is_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code for `architecture`, such as `sm_86`, runs on a compute `capability`."""
    match = CUDA_ARCHITECTURE.fullmatch(architecture)
    if match is None:  # ROCm names such as gfx90a have no compute capability.
        return True
    kind, major, minor, suffix = match.groups()
    target = int(major), int(minor)
    if suffix == "a":  # Architecture-specific code.
        return capability == target
    if kind == "compute" and not suffix:  # The driver compiles PTX for any later device.
        return capability >= target
    return capability >= target and capability[0] == target[0]


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Return the context to hold while using `device`: concurrent MPS calls abort the process."""
    return _mps_lock if device.type == "mps" else nullcontext()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute CUDA convolutions and matrix products in IEEE float32. The settings are global."""
    backends: Any = torch.backends
    with _tf32_lock, ExitStack() as stack:
        # A setting inherits from an earlier one, so only explicit values are read and restored.
        for owner in (backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul):
            if owner.fp32_precision != "ieee":
                stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                owner.fp32_precision = "ieee"
        yield


def select_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit type that `device` supports natively, or else float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def enable_autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Return a context in which convolutions and matrix products on `device` use `dtype`."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def create_worker_pool() -> Iterator[Executor]:
    """Yield a pool whose workers divide torch's intra-op threads among themselves."""
    thread_count = torch.get_num_threads()
    worker_count = min(THREAD_COUNT, thread_count)

    def limit_threads() -> None:
        torch.get_num_threads()  # Otherwise this thread's first operation would undo the next line.
        torch.set_num_threads(thread_count // worker_count)

    try:
        with ThreadPoolExecutor(worker_count, initializer=limit_threads) as pool:
            yield pool
    finally:
        torch.set_num_threads(thread_count)  # New threads inherit the last value that was set.

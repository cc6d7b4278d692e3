"""Mocks of torch's CUDA device queries."""

import torch

# The architectures of torch's CUDA 13 build, and the compute capabilities of two GPUs.
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
V100, A100 = (7, 0), (8, 0)


def mock_cuda_devices(monkeypatch, architectures, capabilities):
    """Make torch report kernels for `architectures`, and a GPU for each of `capabilities`."""
    queries = {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "current_device": lambda: 0,
        "get_arch_list": lambda: architectures,
        "get_device_capability": capabilities.__getitem__,
        "get_device_name": lambda _: "Tesla V100",
    }
    for name, query in queries.items():
        monkeypatch.setattr(torch.cuda, name, query)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)

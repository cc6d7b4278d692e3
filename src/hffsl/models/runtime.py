"""Selects the runtime of a network. torch is imported only if it is selected."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from hffsl.imaging.decode import Preprocessing
from hffsl.models.network import Architecture, Graph, Network, Tensors

# The device files of NVIDIA's driver, of ROCm and of WSL.
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def create_network(
    architecture: Architecture,
    preprocessing: Preprocessing,
    graph: Graph | None,
    tensors: Tensors,
    device: str,
) -> Network:
    """Return the network on ONNX Runtime, unless it has no `graph` or torch can use a GPU.

    `device` is a value of the setting workers.device. A quantized network always runs on the CPU.
    """
    if graph and (graph.is_quantized or _is_cpu(device)):
        from hffsl.models.onnx_network import OnnxNetwork

        return OnnxNetwork(architecture, preprocessing, graph, tensors)
    from hffsl.models.device import select_device
    from hffsl.models.torch_network import TorchNetwork

    network = TorchNetwork.from_tensors(architecture, preprocessing, graph, tensors)
    return network.move_to(select_device(device))


def select_runtime(network: Network, device: str) -> Network:
    """Return the trained `network` on the runtime that loading it onto `device` would select."""
    if not (network.graph and _is_cpu(device)):
        return network
    arguments = (network.architecture, network.preprocessing, network.graph, network.get_tensors())
    return create_network(*arguments, device)


def _is_cpu(device: str) -> bool:
    has_driver = shutil.which("nvidia-smi") or any(map(Path.exists, map(Path, GPU_DEVICE_FILES)))
    may_have_gpu = (has_driver or sys.platform == "darwin") and find_spec("torch")
    if device == "cpu" or (device == "auto" and not may_have_gpu):
        return True
    from hffsl.models.device import select_device

    return select_device(device).type == "cpu"

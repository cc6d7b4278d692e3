"""Exports a torch network as an ONNX graph without its weights."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from hffsl.errors import HffslError
from hffsl.imaging.decode import Pixels
from hffsl.imaging.probes import create_probe_pixels
from hffsl.models.arrays import normalize_rows
from hffsl.models.network import Graph
from hffsl.models.onnx_network import INPUT_NAME, OnnxNetwork
from hffsl.models.torch_network import TorchNetwork

TOLERANCE = 1e-3

# An export takes seconds, and a study trains one architecture many times.
_graphs_by_structure: dict[str, Graph | None] = {}


class PixelInput(nn.Module):
    """Gives `network` the (N, H, W, channels) uint8 pixels of the decoder."""

    def __init__(self, network: TorchNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.network(pixels.permute(0, 3, 1, 2).float())
        return features


def export_float_graph(network: TorchNetwork) -> Graph | None:
    """Return the graph of `network`, or None if ONNX Runtime cannot reproduce its features."""
    key = repr((network.architecture, network.preprocessing))
    if key not in _graphs_by_structure:
        _graphs_by_structure[key] = None
        if network.device.type != "cpu":
            network = deepcopy(network).move_to(torch.device("cpu"))
        with suppress(Exception):  # ONNX Runtime's errors have no other base class.
            exported = export_network(network)
            pixels = create_probe_pixels(network.preprocessing)[-1:]
            # A backbone with Python control flow may be traced without an error, and be wrong.
            features = [normalize_rows(each.embed(pixels)) for each in (network, exported)]
            if np.allclose(features[0], features[1], atol=TOLERANCE):
                _graphs_by_structure[key] = exported.graph
    return _graphs_by_structure[key]


def export_network(network: TorchNetwork, is_quantized: bool = False) -> OnnxNetwork:
    """Return `network`, which is on the CPU, on ONNX Runtime. Raise HffslError if that fails."""
    # A quantized network takes one image, so an exported loop over it gets the same optimizations.
    example = create_probe_pixels(network.preprocessing)[: 1 if is_quantized else None]
    backbone = network.architecture.backbone
    # The optimizer would fold the weights into new constants.
    model = trace_module(PixelInput(network), example, ["features"], backbone, optimize=False)
    tensors = network.get_tensors()
    for name, value in model.graph.initializers.items():
        if (tensor := tensors.get(key := name.removeprefix("network."))) is not None:
            dtype, shape = ir.DataType.from_numpy(tensor.dtype), ir.Shape(tensor.shape)
            value.const_value = ir.ExternalTensor(
                key, 0, tensor.nbytes, dtype, shape=shape, name=name
            )
    graph = Graph(ir.to_proto(model).SerializeToString(), network.dim, is_quantized)
    return OnnxNetwork(network.architecture, network.preprocessing, graph, tensors)


def trace_module(
    module: nn.Module,
    example: Pixels,
    output_names: Sequence[str],
    backbone: str,
    optimize: bool = True,
) -> ir.Model:
    """Return the ONNX model of `module`, for one image if `example` is one, or else any count."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (torch.from_numpy(example),),
                input_names=[INPUT_NAME],
                output_names=output_names,
                dynamic_shapes=({0: "images"},) if len(example) > 1 else None,
                optimize=optimize,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise HffslError(f"backbone {backbone!r} cannot be exported to ONNX") from error
    assert program is not None  # noqa: S101 (only the legacy exporter returns None)
    return ClearMetadataAndDocStringPass()(program.model).model  # The metadata has local paths.

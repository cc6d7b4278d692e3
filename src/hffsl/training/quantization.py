"""Quantizes the linear layers of a network to int8, for ONNX Runtime."""

from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic, symbolic_multi_out

from hffsl.errors import HffslError
from hffsl.imaging.decode import Pixels
from hffsl.imaging.probes import create_probe_pixels
from hffsl.models.arrays import normalize_rows
from hffsl.models.network import Network
from hffsl.models.onnx_network import OnnxNetwork
from hffsl.models.torch_network import TorchNetwork
from hffsl.training.graph_export import export_network

# With all 8 bits, the 16-bit sums of processors without VNNI would saturate.
MAX_WEIGHT = 64
# A layer stays in float if a quantization step exceeds this fraction of its median token's RMS.
MAX_RELATIVE_STEP = 1.0
# On a blank background, the first layers make the same rounding error in every token.
FIRST_QUANTIZED_LAYER = 4
# The largest squared error of an embedding, relative to the squared distance between images.
MAX_RELATIVE_ERROR = 0.05


class QuantizedLinear(nn.Module):
    """Has a weight scale for each output, and computes the input's scale. It is only exported."""

    weight: Tensor
    scale: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, self.bias = layer.weight.detach().T, layer.bias
        self.register_buffer("scale", weight.abs().amax(dim=0).clamp(min=1e-12) / MAX_WEIGHT)
        self.register_buffer("weight", (weight / self.scale).round().to(torch.int8).contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        dtypes, shapes = (torch.uint8, torch.float32, torch.uint8), (inputs.shape, (), ())
        values, scale, zero_point = symbolic_multi_out(
            "DynamicQuantizeLinear", [inputs], dtypes=dtypes, shapes=shapes
        )
        operands, shape = [values, self.weight, zero_point], (*inputs.shape[:-1], len(self.scale))
        products = symbolic("MatMulInteger", operands, dtype=torch.int32, shape=shape)
        outputs = products.float() * (scale * self.scale)
        return outputs if self.bias is None else outputs + self.bias


def quantize_network(network: TorchNetwork) -> OnnxNetwork:
    """Return the int8 version of `network`, which is on the CPU and is unusable afterwards.

    Layers whose inputs have outliers stay in float: a vision transformer has a few tokens of very
    large norm, beside which all others would be rounded to zero.
    """
    steps = _measure_relative_steps(network)
    for part in network.get_parts():
        layers = [(name, layer) for name, layer in part.named_modules() if layer in steps]
        for name, layer in layers[FIRST_QUANTIZED_LAYER:]:
            if steps[layer] <= MAX_RELATIVE_STEP:
                part.set_submodule(name, QuantizedLinear(layer))
    if not any(isinstance(layer, QuantizedLinear) for layer in network.modules()):
        raise HffslError(f"backbone {network.architecture.backbone!r} has no layer to quantize")
    return export_network(network, is_quantized=True)


def is_within_tolerance(quantized: Network, original: Network, pixels: Pixels) -> bool:
    """Return whether `quantized` reproduces the features of `original` on the images `pixels`."""
    actual, expected = (normalize_rows(each.embed(pixels)) for each in (quantized, original))
    error = np.square(actual - expected).sum(axis=1).mean()
    return len(pixels) > 1 and bool(
        error <= MAX_RELATIVE_ERROR * 2 * expected.var(axis=0, ddof=1).sum()
    )


def _measure_relative_steps(network: TorchNetwork) -> dict[nn.Module, float]:
    """Return each linear layer's largest quantization step, relative to its median token's RMS."""
    steps: dict[nn.Module, float] = defaultdict(float)

    def record_step(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        median_rms = inputs[0].square().mean(dim=-1).median().sqrt()
        step = (inputs[0].max().clamp(min=0) - inputs[0].min().clamp(max=0)) / 255
        steps[layer] = max(steps[layer], float(step / median_rms))

    with ExitStack() as hooks:
        for layer in network.modules():
            if type(layer) is nn.Linear:
                hooks.enter_context(layer.register_forward_pre_hook(record_step))
        for pixels in create_probe_pixels(network.preprocessing):
            network.embed(pixels[None])
    return steps

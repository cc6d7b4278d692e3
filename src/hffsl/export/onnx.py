"""Exports a classifier as one ONNX graph, from decoded pixels to probabilities."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from hffsl.errors import HffslError
from hffsl.imaging.dihedral import apply_dihedral_transform
from hffsl.imaging.probes import create_probe_pixels
from hffsl.inference.backends.onnx_runtime import OUTPUT_NAMES, OnnxBackend
from hffsl.inference.classifier import Classifier
from hffsl.models.arrays import normalize_rows
from hffsl.models.calibration import NEIGHBOR_COUNT
from hffsl.models.network import Graph, Tensors
from hffsl.models.torch_network import TorchNetwork
from hffsl.models.transaction import MANIFEST
from hffsl.training.graph_export import TOLERANCE, PixelInput, trace_module


class OnnxExportModule(nn.Module):
    """Maps (N, H, W, channels) uint8 pixels to OUTPUT_NAMES. `embed` computes the features."""

    def __init__(self, model: Classifier, embed: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.embed = model, embed
        # A head fits its baseline on first use, which must not be traced.
        model.head.score(torch.zeros(1, model.backend.embedding_dim))
        self.compactness = torch.from_numpy(model.head.compactness)
        # Each view is a permutation of the pixel indices.
        size, transforms = model.network.preprocessing.size, model.transform.dihedral_transforms
        indices = np.arange(size * size).reshape(1, size, size, 1)
        views = [apply_dihedral_transform(indices, t)[0, :, :, 0] for t in transforms]
        self.view_indices = torch.from_numpy(np.stack(views))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        views = pixels.flatten(1, 2)[:, self.view_indices]  # (N, views, H, W, channels)
        features = self.embed(views.flatten(0, 1)).reshape(
            -1, views.shape[1], self.model.network.dim
        )
        embeddings = self.model.transform(features)
        scores = self.model.head.score(embeddings)
        top_scores, indices = scores.topk(min(1 + NEIGHBOR_COUNT, len(self.model.classes)))
        outputs = self.model.calibration.apply(scores, top_scores, self.compactness[indices[:, 0]])
        return *outputs, normalize_rows(embeddings)


def write_onnx_graph(model: Classifier, file: Path) -> None:
    """Export `model` to `file`, and compare the graph with it."""
    if not model.classes:
        raise HffslError("this model has no classes, so there is no graph to export")
    network, backbone = model.network, model.network.architecture.backbone
    pixels = create_probe_pixels(network.preprocessing)
    trace = partial(trace_module, example=pixels, output_names=OUTPUT_NAMES, backbone=backbone)
    if (graph := network.graph) and graph.is_quantized:
        exported = trace(OnnxExportModule(model, partial(_scan_images, dim=network.dim)))
        [scan] = (node for node in exported.graph if node.op_type == "Scan")
        scan.attributes.add(ir.AttrGraph("body", _build_scan_body(graph, network.get_tensors())))
    else:
        exported = trace(OnnxExportModule(model, PixelInput(TorchNetwork.from_network(network))))
    exported.metadata_props[MANIFEST] = model.format_manifest()
    ir.save(exported, file)
    # A backbone with Python control flow may be traced without an error, and still be wrong.
    if not np.allclose(
        OnnxBackend(file).embed(pixels), model.backend.embed(pixels), atol=TOLERANCE
    ):
        raise HffslError(f"backbone {backbone!r} gives different results in the exported graph")


def _scan_images(pixels: Tensor, dim: int) -> Tensor:
    """A loop over single images, since quantization takes its scale from the entire input."""
    shape = (pixels.shape[0], 1, dim)
    return torch.onnx.ops.symbolic(
        "Scan", [pixels[:, None]], {"num_scan_inputs": 1}, dtype=torch.float32, shape=shape
    )


def _build_scan_body(graph: Graph, tensors: Tensors) -> ir.Graph:
    """Return `graph` with its weights `tensors`, and with names that the outer graph lacks."""
    proto = onnx.compose.add_prefix_graph(onnx.load_from_string(graph.content).graph, "scan/")
    body = ir.serde.deserialize_graph(proto)
    for value in body.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = ir.tensor(tensors[str(value.const_value.location)])
    return body

"""A network as files: its weights, any graph, and its entries in model.json."""

import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from hffsl.imaging.decode import Preprocessing
from hffsl.models.backbones.specification import is_self_contained
from hffsl.models.network import Architecture, Graph, Network, Tensors
from hffsl.models.runtime import create_network
from hffsl.models.serialization import NETWORK
from hffsl.models.transaction import NETWORK_GRAPH


def describe_network(network: Network) -> dict[str, Any]:
    """Return the entries of `network` in model.json."""
    architecture = asdict(network.architecture)
    if architecture["pooling"] == Architecture.pooling:  # Format 1 has no such key.
        del architecture["pooling"]
    entries = {"preprocessing": network.preprocessing.to_manifest(), "architecture": architecture}
    if graph := network.graph:
        checksum = zlib.crc32(graph.content)
        entries["graph"] = {"dim": graph.dim, "quantized": graph.is_quantized, "crc32": checksum}
    return entries


def serialize_network(network: Network, saved_copy: Path | None = None) -> dict[str, bytes | Path]:
    """Return the files of `network` for `write_model`. The weights link to any `saved_copy`."""
    files = {NETWORK: saved_copy or serialize_tensors(network.get_tensors())}
    return files | ({NETWORK_GRAPH: network.graph.content} if network.graph else {})


def serialize_tensors(tensors: Tensors) -> bytes:
    """Return `tensors` in the safetensors format, which would misread a transposed array."""
    return save({name: np.asarray(value, order="C") for name, value in tensors.items()})


def load_network(directory: Path, manifest: dict[str, Any], device: str) -> Network:
    """Load the network in `directory`, whose model.json is `manifest`, onto `device`."""
    architecture, graph = Architecture(**manifest["architecture"]), None
    preprocessing = Preprocessing.from_manifest(manifest["preprocessing"])
    if not is_self_contained(architecture.backbone):
        raise ValueError(f"its backbone {architecture.backbone!r} is an external reference")
    # Without its graph, as after a copy of only the files of format 1, a float network uses torch.
    if (entry := manifest.get("graph")) and (
        entry["quantized"] or (directory / NETWORK_GRAPH).exists()
    ):
        graph = Graph((directory / NETWORK_GRAPH).read_bytes(), entry["dim"], entry["quantized"])
        if zlib.crc32(graph.content) != entry["crc32"]:
            raise ValueError(f"{NETWORK_GRAPH} does not have the checksum in model.json")
    return create_network(
        architecture, preprocessing, graph, load_file(directory / NETWORK), device
    )

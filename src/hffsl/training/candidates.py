"""The networks that can be derived from a pretrained one without training.

`accurate` is the entire network. `fast` is the smallest part of its joined backbone. Each exists
in float32 and in int8.
"""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache

from hffsl.data.cache import evict_stale_caches
from hffsl.data.split import Dataset
from hffsl.errors import HffslError
from hffsl.inference.classifier import Classifier
from hffsl.models.backbones.specification import split_backbone_spec
from hffsl.models.network import Network
from hffsl.models.network_files import describe_network, load_network, serialize_network
from hffsl.models.serialization import FORMAT_VERSION, read_manifest, write_model
from hffsl.models.torch_network import TorchNetwork
from hffsl.models.transaction import MANIFEST, is_model_directory
from hffsl.training.embedding_cache import hash_network
from hffsl.utils.hashing import compute_digest, hash_code

CHECK_IMAGE_COUNT = 6
QUANTIZATION_CODE = ("training/quantization.py", "training/graph_export.py")


class Candidates:
    """Derives the candidate networks from that of `pretrained`, and caches them on disk."""

    def __init__(self, pretrained: Classifier, dataset: Dataset, device: str) -> None:
        self.dataset, self._pretrained, self._device = dataset, pretrained, device
        code, architecture = hash_code(*QUANTIZATION_CODE), pretrained.network.architecture
        self.digest = compute_digest([hash_network(pretrained.network), code])
        is_joined = len(split_backbone_spec(architecture.backbone)) > 1
        self.has_fast = is_joined and architecture.embedding_dim is None
        self.build_validated_model = cache(self._build_validated_model)

    def build_model(self, name: str, is_quantized: bool) -> Classifier:
        """Return the pretrained model on the network of the candidate `name`."""
        network = self._pretrained.network
        if is_quantized or name == "fast":
            network = self._load_network(name, is_quantized)
        return replace(self._pretrained, network=network)

    def _build_validated_model(self, name: str) -> Classifier:
        """Return the int8 candidate if it agrees with float on support images, or else float."""
        from hffsl.training.quantization import is_within_tolerance

        digests = self.dataset.support_set["digest"].drop_duplicates().sort_values()
        images = self.dataset.open_images(self._pretrained.network.preprocessing)
        pixels, rows = images.locate_images(digests.head(CHECK_IMAGE_COUNT).tolist())
        with suppress(HffslError):  # The backbone cannot be quantized or exported.
            quantized = self.build_model(name, is_quantized=True)
            if is_within_tolerance(quantized.network, self._extract_network(name), pixels[rows]):
                return quantized
        return self.build_model(name, is_quantized=False)

    def _extract_network(self, name: str) -> TorchNetwork:
        network = TorchNetwork.from_network(self._pretrained.network)
        return network.extract_smallest_part() if name == "fast" else network

    def _load_network(self, name: str, is_quantized: bool) -> Network:
        key = compute_digest([self.digest, f"{name} {is_quantized}"])
        directory = self.dataset.cache_directory / "networks" / key
        if not is_model_directory(directory):
            network = _convert_network(self._extract_network(name), is_quantized)
            manifest = json.dumps({"format_version": FORMAT_VERSION, **describe_network(network)})
            write_model(directory, serialize_network(network) | {MANIFEST: manifest.encode()})
        directory.touch()
        evict_stale_caches(directory.parent)
        return load_network(directory, read_manifest(directory), self._device)


def _convert_network(network: TorchNetwork, is_quantized: bool) -> Network:
    # The exporter takes a second to import, and a dataset change finds the network in the cache.
    from hffsl.training.graph_export import export_float_graph
    from hffsl.training.quantization import quantize_network

    if is_quantized:
        return quantize_network(network)
    network.graph = export_float_graph(network)
    return network

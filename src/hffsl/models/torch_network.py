"""An embedding network in torch: a backbone and a projection."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from hffsl.errors import wrap_errors
from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.models.arrays import FloatArray
from hffsl.models.backbones.factory import JoinedBackbone, build_backbone
from hffsl.models.backbones.pooling import install_center_pooling
from hffsl.models.backbones.specification import split_backbone_spec
from hffsl.models.device import create_worker_pool, disable_tf32, lock_device
from hffsl.models.fast_paths import CpuFastPaths, SkipWeightInitialization
from hffsl.models.network import Architecture, Graph, Network, Tensors
from hffsl.utils.concurrency import get_batch_size


class TorchNetwork(nn.Module):
    """A trainable `Network`. With `pretrained`, the backbone has its published weights."""

    mean: Tensor
    std: Tensor
    graph: Graph | None = None
    create_worker_pool = staticmethod(create_worker_pool)

    def __init__(
        self, architecture: Architecture, preprocessing: Preprocessing, *, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        name, options = architecture.backbone, architecture.options
        self.backbone, mean, std, name, options = build_backbone(
            name, options, preprocessing, architecture.width, pretrained=pretrained
        )
        self.architecture = replace(architecture, backbone=name, options=options)
        if architecture.pooling == "center":
            install_center_pooling(self.backbone)
        self._frozen: list[nn.Module] = []
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, -1, 1, 1))

        feature_count = self._count_features()
        self.dim = architecture.embedding_dim or feature_count
        self.projection = nn.Sequential()
        if architecture.embedding_dim:
            self.projection.append(nn.Linear(feature_count, self.dim, bias=False))
            self.projection.append(nn.BatchNorm1d(self.dim))
        self.to(memory_format=torch.channels_last).eval()

    @classmethod
    def from_tensors(
        cls,
        architecture: Architecture,
        preprocessing: Preprocessing,
        graph: Graph | None,
        tensors: Tensors,
    ) -> Self:
        """Return a network on the CPU, with a copy of the float weights `tensors`."""
        with SkipWeightInitialization():
            network = cls(architecture, preprocessing)
        network.load_state_dict({name: torch.from_numpy(value) for name, value in tensors.items()})
        network.graph = graph
        return network

    @classmethod
    def from_network(cls, network: Network) -> Self:
        """Return a copy on the CPU of the float `network`."""
        arguments = (network.architecture, network.preprocessing, network.graph)
        return cls.from_tensors(*arguments, network.get_tensors())

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def batch_size(self) -> int:
        return get_batch_size(self.preprocessing.size) * (1 if self.device.type == "cpu" else 16)

    def get_parts(self) -> list[nn.Module]:
        """Return the backbones of a joined backbone, or else the backbone itself."""
        backbone = self.backbone
        return [*backbone.parts] if isinstance(backbone, JoinedBackbone) else [backbone]

    def extract_smallest_part(self) -> "TorchNetwork":
        """Return a network of only the part with the fewest parameters, without a projection."""
        if not isinstance(joined := self.backbone, JoinedBackbone):
            return self
        sizes = [sum(map(Tensor.numel, part.parameters())) for part in joined.parts]
        index = sizes.index(min(sizes))
        name = split_backbone_spec(self.architecture.backbone)[index]
        options = [self.architecture.options[index]]
        architecture = replace(
            self.architecture, backbone=name, embedding_dim=None, options=options
        )
        with SkipWeightInitialization():
            network = TorchNetwork(architecture, self.preprocessing)
        network.backbone = joined.parts[index]
        network.mean, network.std = 255 * joined.means[index, None], 255 * joined.stds[index, None]
        return network

    def freeze(self, fraction: float) -> None:
        """Freeze the first `fraction` of each backbone's parameters, and unfreeze the others."""
        self._frozen = []
        self.requires_grad_(True)
        for part in self.get_parts():
            remaining = fraction * sum(tensor.numel() for tensor in part.parameters())
            for layer in part.modules():
                tensors = list(layer.parameters(recurse=False))
                remaining -= sum(tensor.numel() for tensor in tensors)
                if tensors and remaining >= 0:
                    self._frozen.append(layer)
                    for tensor in tensors:
                        tensor.requires_grad = False

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.training = False  # Otherwise batch norm would update its statistics.
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Return unnormalized (N, dim) features for (N, channels, H, W) `images` in [0, 255]."""
        # Broadcasting also expands a grayscale image to a color backbone's three channels.
        scaled = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        features: Tensor = self.projection(self.backbone(scaled))
        return features.float()

    @torch.inference_mode()
    def embed(self, pixels: Pixels) -> FloatArray:
        batches = torch.from_numpy(pixels).split(self.batch_size)
        precision = disable_tf32() if self.device.type == "cuda" else nullcontext()
        with lock_device(self.device), precision, CpuFastPaths():
            features = [self(batch.to(self.device).permute(0, 3, 1, 2)) for batch in batches]
            return torch.cat(features).cpu().numpy()

    def move_to(self, device: torch.device) -> Self:
        """Like `to(device)`, but safe while other threads use either device."""
        with lock_device(self.device), lock_device(device):
            return self.to(device)

    def get_tensors(self) -> Tensors:
        with lock_device(self.device):
            return {name: x.cpu().contiguous().numpy() for name, x in self.state_dict().items()}

    @torch.no_grad()
    def _count_features(self) -> int:
        size = self.preprocessing.size
        description = f"backbone {self.architecture.backbone!r} cannot take image.size {size}"
        with wrap_errors(description, RuntimeError, AssertionError, ValueError):
            features = self.backbone.eval()(torch.zeros(1, self.mean.shape[1], size, size))
        return int(features.shape[1])

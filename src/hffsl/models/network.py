"""The interface of an embedding network, on either runtime. This module does not import torch."""

from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray
from safetensors import SafetensorError

from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.models.arrays import FloatArray

type Tensors = dict[str, NDArray[Any]]

LOAD_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, SafetensorError)


@dataclass(frozen=True)
class Architecture:
    """The field names are stored in model.json."""

    backbone: str
    width: int
    embedding_dim: int | None
    """None outputs the backbone's features, with no projection."""
    options: list[dict[str, Any]] = field(default_factory=list)
    """For each part of the backbone, the arguments that its publisher built it with."""
    pooling: str = "mean"
    """The value of `pretrain.pooling`."""


@dataclass(frozen=True)
class Graph:
    """A network's computation in ONNX. The weights are external, so it stays valid in training."""

    content: bytes = field(repr=False)
    dim: int
    """The number of output features."""
    is_quantized: bool = False
    """Whether linear layers are in int8. torch cannot run such a network."""


class Network(Protocol):
    """Maps images to `dim` features."""

    architecture: Architecture
    preprocessing: Preprocessing
    dim: int

    @property
    def graph(self) -> Graph | None:
        """None if the backbone cannot be exported, or in a model that was saved without one."""

    @property
    def batch_size(self) -> int:
        """The number of images to embed at once."""

    def embed(self, pixels: Pixels) -> FloatArray:
        """Return (N, dim) features for (N, H, W, channels) `pixels`. It is thread-safe."""

    def get_tensors(self) -> Tensors:
        """Return the weights, by their names in network.safetensors."""

    def create_worker_pool(self) -> AbstractContextManager[Executor]:
        """Return the threads that process batches concurrently."""

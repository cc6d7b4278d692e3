"""The training set, and the sampling of its batches."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from hffsl.config.schema import AugmentParams
from hffsl.data.image_cache import ImageCache
from hffsl.data.split import get_class_indices
from hffsl.imaging.dihedral import TRANSFORM_SETS, compose_with_rotations
from hffsl.training.augment import apply_transforms, sample_transforms

type Indices = NDArray[np.int64]
type RowReader = Callable[[Indices], Tensor]
"""Reads rows of an array that may not fit in memory."""

COPY_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class TrainingSet:
    """Example i is row `rows[i]` of `read`: an image, or an embedding without `transforms`."""

    read: RowReader
    rows: Indices
    labels: Indices
    transforms: Indices | None = None
    """The dihedral transform of each example."""

    @classmethod
    def from_images(
        cls, images: ImageCache, samples: pd.DataFrame, classes: list[str], class_poses: str
    ) -> Self:
        """Label `samples` by `classes`, and append synthetic classes for each of `class_poses`."""
        pixels, rows = images.locate_images(samples["digest"].tolist())
        labels, rotations = get_class_indices(samples, classes), samples["turns"].to_numpy()
        transforms = TRANSFORM_SETS[class_poses]
        return cls(
            lambda indices: torch.from_numpy(pixels[indices]),
            np.tile(rows, len(transforms)),
            np.concatenate([labels + copy * len(classes) for copy in range(len(transforms))]),
            np.concatenate([compose_with_rotations(rotations, t) for t in transforms]),
        )

    def preload(self, device: torch.device, max_bytes: float) -> Self:
        """Return the same examples with their rows on `device`, if they fit in `max_bytes`."""
        used, rows = np.unique(self.rows, return_inverse=True)
        first = send_to_device(self.read(used[:1]), device)
        if len(used) * first.nbytes > max_bytes:
            return self
        data = first.new_empty(len(used), *first.shape[1:])
        for start in range(0, len(used), COPY_CHUNK_SIZE):
            data[start : start + COPY_CHUNK_SIZE] = self.read(used[start : start + COPY_CHUNK_SIZE])
        return replace(self, read=lambda indices: data[send_to_device(indices, device)], rows=rows)

    def load_batch(
        self, indices: Indices, shard: slice, limits: AugmentParams, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return the augmented inputs of `indices[shard]`, and the labels of all `indices`."""
        inputs = send_to_device(self.read(self.rows[indices[shard]]), device)
        if self.transforms is not None:
            maps = sample_transforms(torch.from_numpy(self.transforms[indices]), limits)[shard]
            images = inputs.permute(0, 3, 1, 2).float()
            inputs = apply_transforms(images, send_to_device(maps, device))
        return inputs, send_to_device(self.labels[indices], device)


def send_to_device(values: Indices | Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`, without waiting for the work that is queued on a GPU."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class BatchSampler(Iterator[Indices]):
    """Endlessly yields each step's example indices. `sample` returns the next one or more."""

    def __init__(self, steps_per_epoch: int, sample: Callable[[], list[Indices]]) -> None:
        self.steps_per_epoch, self._sample = steps_per_epoch, sample
        self._queue: deque[Indices] = deque()

    def __next__(self) -> Indices:
        self._queue = self._queue or deque(self._sample())
        return self._queue.popleft()

    def state_dict(self) -> dict[str, Any]:
        return {"queue": [torch.from_numpy(indices) for indices in self._queue]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._queue = deque(indices.numpy() for indices in state["queue"])


def create_epoch_sampler(
    is_primary: NDArray[np.bool_], batch_size: int, replay: float = 0, labels: Indices | None = None
) -> BatchSampler:
    """Return a sampler of shuffled epochs.

    Args:
        is_primary: For each example, whether every epoch includes it.
        batch_size: The approximate number of examples per step.
        replay: The number of other examples per primary one, which each epoch samples anew.
        labels: If given, classes are sampled equally often, and examples may repeat.
    """
    primary, others = np.flatnonzero(is_primary), np.flatnonzero(~is_primary)
    replay_count = min(math.ceil(replay * len(primary)), len(others))
    size = len(primary) + replay_count
    step_count = min(max(1, round(size / batch_size)), size // 2)  # Batch norm needs two examples.

    def sample_epoch() -> list[Indices]:
        if labels is None:
            parts = [primary, others[torch.randperm(len(others)).numpy()[:replay_count]]]
        else:
            parts = [_sample_balanced(primary, labels, len(primary))]
            parts.append(_sample_balanced(others, labels, replay_count))
        return np.array_split(np.concatenate(parts).take(torch.randperm(size).tolist()), step_count)

    return BatchSampler(step_count, sample_epoch)


def _sample_balanced(pool: Indices, labels: Indices, count: int) -> Indices:
    """Systematic sampling: if the classes have equal sizes, no example is sampled twice."""
    if not count:
        return pool[:0]
    pool = pool[torch.randperm(len(pool)).numpy()]
    cumulative_weights = np.cumsum(1 / np.bincount(labels[pool])[labels[pool]])
    points = (np.arange(count) + torch.rand(()).item()) * cumulative_weights[-1] / count
    return np.asarray(pool[np.searchsorted(cumulative_weights, points)])

"""The peers of benchmarks/race.py, each trained as its own documentation shows.

Both get the standard four-block network for Omniglot, decoded images, random affine transforms like
hffsl's, and a learning rate that anneals over exactly their time budget. Their defaults scored
highest in trials of `race.py tune`: see docs/results.md.
"""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import torch
from easyfsl.datasets import FewShotDataset
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from pytorch_metric_learning.losses import CosFaceLoss
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, Sampler
from torchvision.models import resnet50
from torchvision.transforms import InterpolationMode, RandomAffine

IMAGE_SIZE = 28
WARMUP_FRACTION = 0.05


class LabeledImages(NamedTuple):
    pixels: Tensor
    """(N, 1, IMAGE_SIZE, IMAGE_SIZE), with the foreground at 1 and the background at 0."""
    labels: Tensor


class TrainedPeer(NamedTuple):
    image_count: int
    """The number of images that training processed."""
    classify: Callable[[LabeledImages, Tensor], Tensor]
    """Maps the support set and the queries' pixels to the queries' labels."""


class AugmentedDataset(FewShotDataset):
    """`images` under random affine transforms, whose ranges `affine_strength` scales."""

    def __init__(self, images: LabeledImages, affine_strength: float) -> None:
        self.pixels, self.labels = images.pixels, images.labels.tolist()
        shift, zoom = (
            (0.07 * affine_strength,) * 2,
            (1 - 0.18 * affine_strength, 1 + 0.18 * affine_strength),
        )
        shear = (-10 * affine_strength, 10 * affine_strength) * 2
        self.transform = RandomAffine(
            12 * affine_strength, shift, zoom, shear, InterpolationMode.BILINEAR
        )
        self.is_augmented = affine_strength > 0

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.pixels[index]
        return self.transform(image) if self.is_augmented else image, self.labels[index]

    def __len__(self) -> int:
        return len(self.labels)

    def get_labels(self) -> list[int]:
        return self.labels


def train_cosface(
    base: LabeledImages,
    seconds: float,
    lr: float = 0.012,
    loss_lr: float = 1,
    batch_size: int = 64,
    margin: float = 0.1,
    scale: float = 20,
    width: int = 32,
    affine_strength: float = 1,
) -> TrainedPeer:
    """Train CosFace from pytorch-metric-learning on `base` for `seconds`."""
    dim = 128
    # A linear embedding layer replaces the last pooling, which would leave a 1 x 1 feature map.
    blocks = build_conv_blocks(width)[:-1]
    network = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(9 * width, dim), nn.BatchNorm1d(dim))
    loss = CosFaceLoss(int(base.labels.max()) + 1, dim, margin=margin, scale=scale)
    groups = [{"params": network.parameters()}, {"params": loss.parameters(), "lr": loss_lr}]
    loader = DataLoader(
        AugmentedDataset(base, affine_strength), batch_size, shuffle=True, drop_last=True
    )
    losses = (loss(network(images), labels) for images, labels in repeat_batches(loader))
    step_count = minimize_loss(losses, torch.optim.Adam(groups, lr), seconds)

    @torch.inference_mode()
    def classify(support: LabeledImages, queries: Tensor) -> Tensor:
        def embed(pixels: Tensor) -> Tensor:
            return normalize(torch.cat([network.eval()(batch) for batch in pixels.split(128)]))

        sums = torch.zeros(int(support.labels.max()) + 1, dim)
        means = normalize(sums.index_add_(0, support.labels, embed(support.pixels)))
        return (embed(queries) @ means.T).argmax(dim=1)

    return TrainedPeer(step_count * batch_size, classify)


def train_prototypical(
    base: LabeledImages,
    seconds: float,
    lr: float = 0.015,
    ways: int = 64,
    shots: int = 1,
    queries: int = 1,
    width: int = 32,
    affine_strength: float = 1,
) -> TrainedPeer:
    """Train a Prototypical Network from easyfsl on `base` for `seconds`."""
    model = PrototypicalNetworks(nn.Sequential(*build_conv_blocks(width)[:-1], nn.Flatten()))
    dataset = AugmentedDataset(base, affine_strength)
    # easyfsl 1.5 passes an argument that torch's Sampler no longer takes.
    with patch.object(Sampler, "__init__", lambda *_, **__: None):
        sampler = TaskSampler(dataset, ways, shots, queries, n_tasks=100)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)

    def generate_losses() -> Iterator[Tensor]:
        for support, support_labels, query_pixels, query_labels, _ in repeat_batches(loader):
            model.process_support_set(support, support_labels)
            yield cross_entropy(model(query_pixels), query_labels)

    step_count = minimize_loss(generate_losses(), torch.optim.Adam(model.parameters(), lr), seconds)

    @torch.inference_mode()
    def classify(support: LabeledImages, query_pixels: Tensor) -> Tensor:
        model.eval().process_support_set(*support)
        return torch.cat([model(batch).argmax(dim=1) for batch in query_pixels.split(128)])

    return TrainedPeer(step_count * ways * (shots + queries), classify)


PEERS: dict[str, Callable[..., TrainedPeer]] = {
    "cosface": train_cosface,
    "prototypical": train_prototypical,
}


def measure_resnet50_throughput(seconds: float = 20) -> float:
    """Return the training images per second of the paper's network in plain PyTorch, at 64 px."""
    batch_size, dim, class_count = 128, 256, 3856
    network, loss = resnet50(num_classes=dim), CosFaceLoss(class_count, dim, margin=0, scale=10)
    images, labels = torch.rand(batch_size, 3, 64, 64), torch.randint(class_count, (batch_size,))
    optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()])
    loss(network(images), labels).backward()  # The first step builds its kernels.
    start_time = time.process_time()
    step_count = minimize_loss((loss(network(images), labels) for _ in count()), optimizer, seconds)
    return step_count * batch_size / (time.process_time() - start_time)


def seed_peers(seed: int) -> None:
    """Seed the generators that the peers use with `seed`."""
    random.seed(seed)
    torch.manual_seed(seed)


def build_conv_blocks(width: int) -> list[nn.Module]:
    """Return the layers of the four-block network, with `width` channels."""
    layers: list[nn.Module] = []
    for in_channels in (1, width, width, width):
        convolution = nn.Conv2d(in_channels, width, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
    return layers


def repeat_batches(loader: DataLoader) -> Iterator[list[Tensor]]:
    """Yield the batches of `loader`, for an unlimited number of epochs."""
    while True:
        yield from loader


def minimize_loss(
    losses: Iterable[Tensor], optimizer: torch.optim.Optimizer, seconds: float
) -> int:
    """Take an `optimizer` step on each of `losses` for `seconds`, and return the step count."""
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    start_time, step_count = time.process_time(), 0
    for loss in losses:
        progress = (time.process_time() - start_time) / seconds
        if progress >= 1:
            break
        lr_factor = min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_factor
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step_count += 1
    return step_count

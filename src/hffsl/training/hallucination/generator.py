"""The network that generates new features of a class by analogy, and its training."""

from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from hffsl.config.schema import Params, TrainingParams
from hffsl.data.cache import evict_stale_caches
from hffsl.errors import HffslError
from hffsl.models.device import select_device
from hffsl.training.batches import TrainingSet, create_epoch_sampler
from hffsl.training.hallucination.analogies import Centroids, cluster_features, mine_quadruplets
from hffsl.training.objectives.base import Objective
from hffsl.training.trainer import Trainer, seed_everything
from hffsl.utils.files import write_atomic
from hffsl.utils.hashing import compute_digest, hash_code

HIDDEN_DIM = 512
CHUNK_SIZE = 8192
LEARNING_RATE = 0.002


class Generator(nn.Module):
    """G([a1, b1, b2]) is to a1 as b2 is to b1."""

    def __init__(self, centroids: Centroids) -> None:
        super().__init__()
        self.centroids = centroids
        # Features are divided by this, so that the settings suit features of any norm.
        self.feature_scale = float(centroids.points.square().mean().sqrt())
        dim = centroids.points.shape[1]
        self.layers = nn.Sequential(
            *(nn.Linear(3 * dim, HIDDEN_DIM), nn.ReLU()),
            *(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.ReLU()),
            nn.Linear(HIDDEN_DIM, dim),
        )

    def forward(self, triplets: Tensor) -> Tensor:
        """Map (N, 3, d) `triplets` to (N, d) features. The layers compute a residual to a1."""
        residual: Tensor = self.layers(triplets.flatten(1) / self.feature_scale)
        return triplets[:, 0] + self.feature_scale * residual.float()

    @torch.no_grad()
    def oversample(self, features: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the new features and labels that bring each class in `labels` up to `count`."""
        sizes = labels.unique(return_counts=True)[1]
        missing = (count - sizes).clamp(min=0)
        starts, sizes = (x.repeat_interleave(missing) for x in (sizes.cumsum(0) - sizes, sizes))
        seeds = labels.argsort(stable=True)[starts + torch.randint(2**31, sizes.shape) % sizes]
        pairs = self.centroids.sample_pairs(len(seeds))
        chunks = zip(seeds.split(CHUNK_SIZE), pairs.split(CHUNK_SIZE), strict=True)
        triplets = (torch.cat([features[a, None], self.centroids.points[b]], 1) for a, b in chunks)
        return torch.cat([*map(self, triplets)]), labels[seeds]


class AnalogyObjective(Objective):
    """mse_weight * MSE + the base classifier's loss. A label is the index of the centroid a2."""

    points: Tensor
    classes: Tensor
    class_weights: Tensor

    def __init__(self, generator: Generator, class_weights: Tensor, mse_weight: float) -> None:
        super().__init__()
        self._feature_scale, self._mse_weight = generator.feature_scale, mse_weight
        self.register_buffer("points", generator.centroids.points)
        self.register_buffer("classes", generator.centroids.labels)
        self.register_buffer("class_weights", class_weights / self.points.norm(dim=1).mean())

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        error = mse_loss(features, self.points[labels]) / self._feature_scale**2
        softmax = cross_entropy(features @ self.class_weights.T, self.classes[labels])
        return {"loss": self._mse_weight * error + softmax}


def train_generator(features: Tensor, labels: Tensor, weights: Tensor, params: Params) -> Generator:
    """Train a generator on the base classes.

    Args:
        features: (N, d) features of the base support set.
        labels: (N,) indices into `weights`.
        weights: (C, d) class weights that give the logits of a unit embedding.
        params: The settings, of which `finetune.hallucinate` applies.
    """
    settings = params.finetune.hallucinate
    seed_everything(params.seed)
    generator = Generator(cluster_features(features, labels, settings.centroids))
    quadruplets = mine_quadruplets(generator.centroids, settings.pairs).numpy()
    points = generator.centroids.points
    training_set = TrainingSet(points.__getitem__, quadruplets[:, [0, 2, 3]], quadruplets[:, 1])
    steps, device = settings.steps, select_device(params.workers.device)
    training = TrainingParams(epochs=steps, max_steps=steps, optimizer="adamw", lr=LEARNING_RATE)
    sampler = create_epoch_sampler(np.ones(len(quadruplets), bool), training.batch_size)
    objective = AnalogyObjective(generator, weights, settings.mse_weight)
    Trainer("generator", generator, objective, training_set, sampler, training, device).train()
    return generator.cpu()


def get_generator(
    features: Tensor, labels: Tensor, weights: Tensor, params: Params, cache_directory: Path
) -> Generator:
    """Return the result of `train_generator`, from `cache_directory` if it is there."""
    if (labels.bincount() > 1).sum() < 2:
        raise HffslError("finetune.hallucinate needs two base classes with two support images")
    settings = f"{params.seed} {params.finetune.hallucinate.model_dump_json(exclude={'count'})}"
    tensors = (tensor.contiguous().numpy().data for tensor in (features, labels, weights))
    key = compute_digest([settings, hash_code("training"), *tensors])
    file = cache_directory / "generators" / key / "generator.safetensors"
    with FileLock(file.with_name("lock")):
        if not file.is_file():
            generator = train_generator(features, labels, weights, params)
            write_atomic(file, save(generator.state_dict() | generator.centroids._asdict()))
    file.parent.touch()
    evict_stale_caches(file.parent.parent)
    state = load(file.read_bytes())
    generator = Generator(Centroids(state.pop("points"), state.pop("labels")))
    generator.load_state_dict(state)
    return generator

"""Pretraining: learns the embedding on the base classes."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from hffsl.config.schema import Params, PretrainParams
from hffsl.data.split import Dataset, get_class_names, select_pretraining_samples
from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.imaging.dihedral import TRANSFORM_SETS
from hffsl.inference.classifier import Classifier
from hffsl.models.backbones.specification import resolve_backbone_paths
from hffsl.models.calibration import Calibration
from hffsl.models.device import select_device
from hffsl.models.heads.base import Head
from hffsl.models.heads.baselines import BASELINES
from hffsl.models.heads.cosine import CosineHead
from hffsl.models.heads.support import SupportHead
from hffsl.models.network import Architecture
from hffsl.models.runtime import select_runtime
from hffsl.models.torch_network import TorchNetwork
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.batches import TrainingSet, create_epoch_sampler
from hffsl.training.callbacks import BestEpoch
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.objectives.classification import OBJECTIVES, ClassObjective
from hffsl.training.objectives.episodic import EpisodicObjective
from hffsl.training.tasks import score_val_task
from hffsl.training.trainer import Callback, Trainer, TrainingResult, seed_everything


def pretrain(
    dataset: Dataset, params: Params, callbacks: Sequence[Callback] = (), root: Path = Path()
) -> TrainingResult:
    """Build the network, and train it on the base support set if that has two or more classes.

    Args:
        dataset: Only its `select_pretraining_samples` are read.
        params: The settings, of which `seed`, `image` and `pretrain` apply.
        callbacks: For the trainer.
        root: The directory at which a relative backbone path starts.

    Returns:
        A model with the learned weights of the base classes (a baseline has no classes), and the
        training curve.
    """
    settings = params.pretrain
    samples, val = select_pretraining_samples(dataset.samples, settings.choose_epoch)
    if settings.epochs == 0 or samples["label"].nunique() < 2:
        samples = samples.iloc[:0]
    classes = get_class_names(samples)
    if settings.method in BASELINES and not (classes or settings.pretrained):
        needs = "two base classes and an epoch, or pretrained weights: a baseline is not fine-tuned"
        raise HffslError(f"pretrain.method: {settings.method} needs {needs}")
    seed_everything(params.seed)
    network = _build_network(params, root.absolute(), is_trained=bool(classes))
    model = _build_model(network, settings)
    head = model.head
    images = dataset.open_images(network.preprocessing)
    training_set = TrainingSet.from_images(images, samples, classes, settings.class_poses)
    objective: EpisodicObjective | ClassObjective
    if isinstance(head, SupportHead):
        objective = EpisodicObjective(head.baseline, training_set.labels, settings)
        sampler = objective.create_sampler()
    else:
        if settings.pretrained and settings.embedding_dim is None and classes:
            # Random class weights would distort pretrained features before they converge.
            cache = EmbeddingCache(dataset, network)
            weights = cache.compute_view_means(samples, classes, settings.class_poses)
        else:
            class_count = len(TRANSFORM_SETS[settings.class_poses]) * len(classes)
            weights = normalize(torch.randn(class_count, network.dim))
        objective = OBJECTIVES[settings.method](weights, settings.scale, settings)
        is_primary = np.ones(len(training_set.rows), bool)
        labels = training_set.labels if settings.balance else None
        sampler = create_epoch_sampler(is_primary, settings.batch_size, 0, labels)
    if val["label"].nunique() >= 2 and val["query"].any():
        callbacks = [BestEpoch(lambda: _compute_val_top1(model, dataset, val)), *callbacks]
    arguments = (network, objective, training_set, sampler, settings, network.device, callbacks)
    curve = Trainer("pretrain", *arguments).train()
    objective.cpu().requires_grad_(False)
    model.calibration = Calibration(objective.scale.item())
    if not isinstance(objective, EpisodicObjective):  # The synthetic classes are dropped.
        model.head = replace(head, weights=objective.weights[: len(classes)].numpy())
        model.classes = classes
    # Imported here, since telemetry must be disabled before ONNX Runtime is imported.
    from hffsl.training.graph_export import export_float_graph

    network.graph = export_float_graph(network)
    model.network = select_runtime(network, params.workers.device)
    return TrainingResult(model, curve)


def _build_network(params: Params, root: Path, is_trained: bool) -> TorchNetwork:
    settings = params.pretrain
    # An untrained projection would only degrade a pretrained backbone's features.
    dim = None if settings.pretrained and not is_trained else settings.embedding_dim
    backbone = resolve_backbone_paths(settings.backbone, root)
    if backbone == "compact":
        architecture = Architecture(backbone, settings.width, dim)
    else:
        architecture = Architecture(backbone, PretrainParams().width, dim, pooling=settings.pooling)
    preprocessing = Preprocessing(**params.image.model_dump())
    network = TorchNetwork(architecture, preprocessing, pretrained=settings.pretrained)
    network.freeze(settings.frozen)
    return network.move_to(select_device(params.workers.device))


def _build_model(network: TorchNetwork, settings: PretrainParams) -> Classifier:
    """Return an untrained classifier without classes."""
    head: Head = CosineHead(np.empty((0, network.dim), np.float32), settings.method)
    if settings.method in BASELINES:
        baseline = BASELINES[settings.method](network.dim, settings.scale)
        head = SupportHead(
            np.empty((0, 1, network.dim), np.float32), settings.method, baseline=baseline
        )
    transform = EmbeddingTransform(normalizes_views=head.expects_unit_embeddings)
    return Classifier(network, transform, head, Calibration(settings.scale), [])


@torch.no_grad()
def _compute_val_top1(model: Classifier, dataset: Dataset, val: pd.DataFrame) -> float:
    if isinstance(head := model.head, SupportHead):  # A head scores on the CPU.
        baseline = deepcopy(head.baseline).cpu().requires_grad_(False)
        model = replace(model, head=replace(head, baseline=baseline))
    task = score_val_task(model, EmbeddingCache(dataset, model.network), val)
    return task.scores.compute_accuracy() or 0

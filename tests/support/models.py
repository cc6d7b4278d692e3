"""Tiny models and scoring tasks that need no workspace."""

import numpy as np
import torch
from torch.nn.functional import normalize

from hffsl.config.schema import TrainingParams
from hffsl.imaging.decode import Preprocessing
from hffsl.inference.classifier import Classifier
from hffsl.models.calibration import Calibration
from hffsl.models.heads.baselines import BASELINES
from hffsl.models.heads.cosine import CosineHead
from hffsl.models.heads.support import SupportHead
from hffsl.models.network import Architecture
from hffsl.models.torch_network import TorchNetwork
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.batches import TrainingSet, create_epoch_sampler
from hffsl.training.objectives.classification import CosineObjective
from hffsl.training.trainer import Trainer, seed_everything
from tests.support.images import make_drawing

CPU = torch.device("cpu")
CLASS_NAMES = ["007", "NA", "<b>é</b>", "猫"]
CLASS_IMAGES = [make_drawing(name, 0) for name in CLASS_NAMES]


def make_classifier(backbone="compact", size=32, views="upright", method="am-softmax"):
    """Return an untrained network with `CLASS_NAMES` imprinted from `CLASS_IMAGES`."""
    torch.manual_seed(0)
    network = TorchNetwork(
        Architecture(backbone, 8, 16), Preprocessing(size, color=False, fit="pad")
    )
    transform = EmbeddingTransform(views, normalizes_views=method not in BASELINES)
    dim = network.dim * len(transform.dihedral_transforms)
    head = CosineHead(np.empty((0, dim), np.float32), method)
    if method in BASELINES:
        baseline = BASELINES[method](network.dim, 16).requires_grad_(False)
        head = SupportHead(np.empty((0, 1, dim), np.float32), method, baseline=baseline)
    model = Classifier(network, transform, head, Calibration(scale=20), [])
    model.add_classes(dict(zip(CLASS_NAMES, CLASS_IMAGES, strict=True)))
    return model


def make_scoring_task(query_count, class_count, noise=0.5):
    """Return (N, 8) query embeddings, their (N,) labels and (C, 8) class weights."""
    torch.manual_seed(0)
    weights = normalize(torch.randn(class_count, 8))
    labels = torch.randint(class_count, (query_count,))
    return normalize(weights[labels] + noise * torch.randn(query_count, 8)), labels, weights


def train_network(seed=0, callbacks=(), device=CPU, **overrides):
    """Train on 10 classes of 6 images. Return the (60, 16) embeddings and the loss curve."""
    preprocessing = Preprocessing(32, color=False, fit="pad")
    pixels = np.stack([preprocessing.decode(make_drawing(str(n // 6), n)) for n in range(60)])
    rows, transforms = np.arange(60), np.zeros(60, int)
    training_set = TrainingSet(lambda i: torch.from_numpy(pixels[i]), rows, rows // 6, transforms)
    seed_everything(seed)
    network = TorchNetwork(Architecture("compact", 4, 16), preprocessing)
    params = TrainingParams(**{"epochs": 15, "batch_size": 30, **overrides})
    objective = CosineObjective(torch.randn(10, 16), 16, params)
    sampler = create_epoch_sampler(np.ones(60, bool), params.batch_size)
    trainer = Trainer(
        "pretrain", network, objective, training_set, sampler, params, device, callbacks
    )
    curve = trainer.train()
    return network.embed(pixels), curve


def save_timm_model(directory, name, **options):
    """Save a randomly initialized timm model in the hub's layout, and return the module."""
    import timm
    from timm.models import save_for_hf

    module = timm.create_model(name, num_classes=0, **options).eval()
    save_for_hf(module, directory, model_args=options, safe_serialization=True)
    return module

"""Imprinting: a class's weight is the normalized mean embedding of its support images."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from hffsl.config.schema import ImprintParams, Params
from hffsl.data.split import Dataset, get_class_indices, get_class_names
from hffsl.inference.classifier import Classifier
from hffsl.models.heads.base import Head
from hffsl.models.heads.cosine import DEFAULT_IMAGE_COUNT, CosineHead
from hffsl.models.heads.support import MAX_SHOTS, SupportHead
from hffsl.models.support_index import SupportIndex
from hffsl.training.corrections import correct_hubness, fit_balance
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.whitening import fit_whitening

# Whitening and balance need only a subset, in which no class dominates.
MAX_FIT_SAMPLES_PER_CLASS = 32
MAX_FIT_SAMPLES = 16384
# Bounds the size of a model with very large base classes.
MAX_INDEXED_SAMPLES_PER_CLASS = 256


def imprint(
    pretrained: Classifier, dataset: Dataset, params: Params, cache: EmbeddingCache | None = None
) -> Classifier:
    """Return a classifier of all base and novel classes, which shares the pretrained network.

    Args:
        pretrained: The result of `pretrain`.
        dataset: Its support set is imprinted.
        params: The settings, of which `imprint` applies.
        cache: An existing cache for this dataset and network.
    """
    samples, settings = dataset.support_set, params.imprint
    transform = replace(pretrained.transform, views=settings.views)
    model = replace(pretrained, transform=transform, classes=get_class_names(samples))
    learned = pretrained.classes if settings.base_weights == "learned" else []
    if not settings.balance:  # Fitting the balance needs all classes.
        samples = samples[~samples["label"].isin(learned)]
    model = refit_model(model, cache or EmbeddingCache(dataset, model.network), samples, settings)
    if learned and isinstance(head := model.head, CosineHead):
        indices = pd.Index(model.classes).get_indexer(pd.Index(learned))
        head.weights[indices] = pretrained.head.weights
        head.get_statistics()[indices] = DEFAULT_IMAGE_COUNT
    return model


def refit_model(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame, params: ImprintParams
) -> Classifier:
    """Return `model` with its whitening and its head fitted to `samples`."""
    model = replace(model, transform=replace(model.transform, whitening=None))
    if isinstance(head := model.head, CosineHead) and (params.whiten or params.balance):
        subset = samples.groupby("label").head(MAX_FIT_SAMPLES_PER_CLASS)
        class_step = len(subset) // MAX_FIT_SAMPLES + 1
        subset = subset[subset.groupby("label", sort=False).ngroup() % class_step == 0]
        copies = torch.from_numpy(np.hstack([*cache.iterate_copies(subset, model.transform)]))
        labels = torch.tensor(get_class_indices(subset, model.classes))
        if params.whiten:
            whitening = fit_whitening(copies.flatten(0, 1), labels.repeat(len(copies)))
            model.transform = replace(model.transform, whitening=whitening)
        if params.balance:
            balance = fit_balance(copies, labels, whiten=params.whiten)
            model.head = replace(head, balance=balance)
    head = imprint_head(model, cache, samples, model.classes)
    model.head = correct_hubness(head, params.hubs) if isinstance(head, CosineHead) else head
    return model


def index_support(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame, dataset: Dataset
) -> SupportIndex:
    """Return the index of `samples`, the images of `dataset` that `model` was imprinted from."""
    samples = samples.groupby("label").head(MAX_INDEXED_SAMPLES_PER_CLASS)
    chunks = (
        x[0] for x in cache.iterate_copies(samples, replace(model.transform, augmented_copies=0))
    )
    files = [*map(dataset.file_names.get, samples["digest"].tolist())]
    return SupportIndex.create(chunks, get_class_indices(samples, model.classes), files)


def imprint_head(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame, classes: list[str]
) -> Head:
    """Return a head of the model's kind that has only `classes`, imprinted from `samples`."""
    head = model.head.select_classes([])
    shape = (*head.weights.shape[:-1], model.backend.embedding_dim)
    head = replace(head, weights=np.empty(shape, np.float32))
    if isinstance(head, SupportHead):
        # A base class keeps no more images than the largest other class, which it would dominate.
        shot_indices = samples.groupby("label").cumcount()
        others = shot_indices[samples["role"] != "base"].to_numpy()
        samples = samples[shot_indices <= (others.max() if len(others) else MAX_SHOTS)]
    batches = cache.iterate_support(samples, classes, model.transform)
    return head.add_embeddings(batches, len(classes))

"""Fine-tuning of the network, or of the class weights alone, on the novel support set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hffsl.config.schema import FinetuneParams, Params
from hffsl.data.split import Dataset, get_class_indices, is_mostly_novel
from hffsl.inference.classifier import Classifier
from hffsl.models.device import select_device
from hffsl.models.heads.cosine import CosineHead
from hffsl.models.runtime import select_runtime
from hffsl.models.torch_network import TorchNetwork
from hffsl.training.batches import TrainingSet, create_epoch_sampler
from hffsl.training.corrections import constrain_class_weights, correct_hubness, interpolate_weights
from hffsl.training.distributed import is_main_process
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.hallucination.generator import get_generator
from hffsl.training.imprint import refit_model
from hffsl.training.objectives.classification import OBJECTIVES
from hffsl.training.trainer import Callback, Curve, Trainer, TrainingResult, seed_everything

# Small enough that the first steps overwrite the random weights.
RANDOM_WEIGHT_NORM = 0.01


def finetune(
    imprinted: Classifier, dataset: Dataset, params: Params, callbacks: Sequence[Callback] = ()
) -> TrainingResult:
    """Fine-tune a copy of `imprinted`. A baseline is returned unchanged.

    Args:
        imprinted: The result of `imprint`.
        dataset: Its novel support set is trained on, with replayed base images.
        params: The settings, of which `seed`, `imprint` and `finetune` apply.
        callbacks: For the trainer.

    Returns:
        The model, which shares its network with `imprinted` unless that was trained, and the curve.
    """
    samples, head = dataset.support_set, imprinted.head
    has_work = params.finetune.epochs and (samples["role"] == "novel").any()
    if not (has_work and isinstance(head, CosineHead)):
        return TrainingResult(imprinted, [])
    tuner = FineTuner(imprinted, head, dataset, samples, params, callbacks)
    return tuner.tune_network() if params.finetune.tune == "network" else tuner.tune_weights()


@dataclass(frozen=True)
class FineTuner:
    """The two kinds of fine-tuning. `head` is that of `model`, and `samples` is the support set."""

    model: Classifier
    head: CosineHead
    dataset: Dataset
    samples: pd.DataFrame
    params: Params
    callbacks: Sequence[Callback]

    def tune_weights(self) -> TrainingResult:
        """Train the class weights on cached embeddings, and on any hallucinated ones."""
        model, head, params, samples = self.model, self.head, self.params, self.samples
        # A linear layer is trained on unnormalized features.
        transform = replace(model.transform, normalizes_views=head.method != "cross-entropy")
        read = EmbeddingCache(self.dataset, model.network).create_reader(samples, transform)
        labels = torch.tensor(get_class_indices(samples, model.classes))
        is_novel = torch.tensor((samples["role"] == "novel").to_numpy())
        if count := params.finetune.hallucinate.count:
            features = read(np.arange(len(labels)))
            base_classes, base_labels = labels[~is_novel].unique(return_inverse=True)
            weights = model.calibration.scale * self._weights[base_classes]
            directory = self.dataset.cache_directory
            generator = get_generator(features[~is_novel], base_labels, weights, params, directory)
            seed_everything(params.seed)
            new, new_labels = generator.oversample(features[is_novel], labels[is_novel], count)
            read, labels = torch.cat([features, new]).__getitem__, torch.cat([labels, new_labels])
            is_novel = torch.cat([is_novel, torch.ones(len(new), dtype=torch.bool)])
        examples = TrainingSet(read, np.arange(len(labels)), labels.numpy())
        tuned, curve, weights = self._train(nn.Identity(), self._get_weights(), examples, is_novel)
        if params.imprint.balance:
            weights = constrain_class_weights(weights, normalize(self._weights), labels.bincount())
        tuned.head = correct_hubness(head.replace_directions(weights.numpy()), params.imprint.hubs)
        return TrainingResult(tuned, curve)

    def tune_network(self) -> TrainingResult:
        """Train a copy of the network and the class weights on augmented images."""
        model, samples = self.model, self.samples
        network = TorchNetwork.from_network(model.network)
        settings, imprinting = self.params.finetune, self.params.imprint
        images = self.dataset.open_images(network.preprocessing)
        examples = TrainingSet.from_images(images, samples, model.classes, settings.class_poses)
        if model.transform.whitening or settings.class_poses != "upright":
            cache = EmbeddingCache(self.dataset, model.network)
            weights = cache.compute_view_means(samples, model.classes, settings.class_poses)
        elif model.transform.views == "upright" and not self.head.balance:
            weights = self._get_weights()
        else:  # Training uses one view, and the identity view is the first part of each weight.
            weights = normalize(self._weights[:, : network.dim])
        network.freeze(settings.frozen)
        is_novel = torch.tensor(np.resize(samples["role"] == "novel", len(examples.rows)))
        tuned, curve, weights = self._train(network, weights, examples, is_novel)
        if settings.restrain:
            shots = samples.loc[samples["role"] == "novel", "label"].value_counts().median()
            interpolate_weights(network, model.network.get_tensors(), 1 / shots)
        tuned.network = select_runtime(network, self.params.workers.device)
        if not settings.reimprint:
            head = self.head.replace_directions(weights[: len(model.classes)].numpy())
            tuned.head = correct_hubness(head, imprinting.hubs)
        elif is_main_process():
            cache = EmbeddingCache(self.dataset, tuned.network)
            tuned = refit_model(tuned, cache, samples, imprinting)
        return TrainingResult(tuned, curve)

    @property
    def _weights(self) -> Tensor:
        return torch.from_numpy(self.head.weights)

    def _get_weights(self) -> Tensor:
        """Return the weights without the hubness correction, which must not be applied twice."""
        return normalize(self._weights) if self.params.imprint.hubs else self._weights

    def _train(
        self, network: nn.Module, weights: Tensor, examples: TrainingSet, is_novel: Tensor
    ) -> tuple[Classifier, Curve, Tensor]:
        """Return a copy of `model` with the learned scale, the curve, and the learned weights."""
        settings, calibration = self.params.finetune, self.model.calibration
        seed_everything(self.params.seed)
        if settings.start == "random":
            weights = RANDOM_WEIGHT_NORM * normalize(torch.randn(weights.shape))
        if not is_mostly_novel(self.samples):
            settings = _reduce_to_touch_up(settings)
        objective = OBJECTIVES[self.head.method](weights, calibration.scale, settings)
        is_primary = is_novel.numpy() | (settings.replay == "all")
        replay = 0 if settings.replay == "all" else settings.replay
        labels = examples.labels if settings.balance else None
        sampler = create_epoch_sampler(is_primary, settings.batch_size, replay, labels)
        device = select_device(self.params.workers.device)
        arguments = (network, objective, examples, sampler, settings, device)
        curve = Trainer("finetune", *arguments, self.callbacks).train()
        model = replace(self.model, calibration=calibration._replace(scale=objective.scale.item()))
        return model, curve, objective.weights.detach().cpu()


def _reduce_to_touch_up(settings: FinetuneParams) -> FinetuneParams:
    """Return the settings for a network that was pretrained on most of the classes."""
    max_steps = min(filter(None, [settings.max_steps, settings.touch_up_steps]), default=None)
    factor = settings.touch_up_lr_factor
    rates = {"lr": factor * settings.lr, "head_lr": factor * settings.head_lr}
    return settings.model_copy(update={"max_steps": max_steps, **rates})

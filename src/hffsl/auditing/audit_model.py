"""The network whose embeddings an audit uses."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from hffsl.config.schema import Params
from hffsl.data.split import Dataset, count_classes
from hffsl.evaluation.network_selection import MAX_SAMPLE_IMAGES, select_network
from hffsl.inference.classifier import Classifier
from hffsl.training.finetune import finetune
from hffsl.training.imprint import imprint
from hffsl.training.pretrain import pretrain


def has_trained_embedding(samples: pd.DataFrame, params: Params) -> bool:
    """Return whether the network is of use before fine-tuning, which memorizes wrong labels."""
    has_base_training = params.pretrain.epochs > 0 and count_classes(samples)["base"] > 1
    return params.pretrain.pretrained or has_base_training


def train_audit_model(dataset: Dataset, params: Params, root: Path = Path()) -> Classifier:
    """Train only as far as an audit needs. A local backbone's path is relative to `root`."""
    model = pretrain(dataset, params, root=root).model
    if not has_trained_embedding(dataset.samples, params):
        return finetune(imprint(model, dataset, params), dataset, params).model
    # For fewer images, selecting a faster network takes longer than it saves.
    if len(dataset.file_names) > 2 * MAX_SAMPLE_IMAGES:
        model, _ = select_network(model, dataset, params)
    return replace(model, transform=replace(model.transform, views=params.imprint.views))

"""Calibration samples for a model with whitening, from cross-validation.

Whitening and tuned class weights separate the classes that they were fitted to. So an image whose
class is only masked scores lower than one of a class that the model has never had.
"""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from hffsl.config.schema import ImprintParams
from hffsl.data.split import get_class_indices, get_class_names
from hffsl.evaluation.calibration import (
    CalibrationSamples,
    measure_queries,
    tabulate_open_set_scores,
)
from hffsl.evaluation.cross_validation import FOLD_COUNT, Fold, refit_fold_model
from hffsl.inference.classifier import Classifier
from hffsl.models.calibration import NEIGHBOR_COUNT
from hffsl.training.embedding_cache import EmbeddingCache


def measure_folds(
    model: Classifier,
    cache: EmbeddingCache,
    samples: pd.DataFrame,
    folds: list[Fold],
    params: ImprintParams,
) -> CalibrationSamples:
    """Return a row for each query of `folds`, the result of `cross_validate` on `samples`.

    As an unknown-class sample, it is scored by a model that is fitted without a fold of classes.
    """
    parts = (measure_queries(fold.embeddings, fold.task.scores, fold.head) for fold in folds)
    measured = CalibrationSamples._make(map(torch.cat, zip(*parts, strict=True)))
    queries = pd.concat(fold.task.queries for fold in folds)
    class_folds = get_class_indices(samples, model.classes) % FOLD_COUNT
    for class_fold in (query_folds := measured.labels % FOLD_COUNT).unique().tolist():
        support, is_left_out = samples[class_folds != class_fold], query_folds == class_fold
        others = replace(model, classes=get_class_names(support))
        others = refit_fold_model(others, cache, support, params)
        embeddings = cache.embed(queries[is_left_out.numpy()], others.transform)
        measured.unknown[is_left_out] = _score_unknown_samples(embeddings, others)
    return measured


def _score_unknown_samples(embeddings: Tensor, model: Classifier) -> Tensor:
    head, tables = model.head, []
    for rows in head.iterate_chunks(len(embeddings)):
        top = head.score(embeddings[rows]).topk(min(1 + NEIGHBOR_COUNT, head.class_count))
        tables.append(tabulate_open_set_scores(top.values, top.indices[:, 0], head))
    return torch.cat(tables)

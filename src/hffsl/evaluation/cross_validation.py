"""Cross-validation of imprinting on cached embeddings. No network is retrained for a fold."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from hffsl.config.schema import CLASSIFICATION_METHODS, ImprintParams, Params
from hffsl.data.split import group_rows_by_class
from hffsl.evaluation.duplicates import (
    estimate_duplicate_cosine,
    group_near_duplicates,
    tighten_duplicate_cosine,
)
from hffsl.inference.classifier import Classifier
from hffsl.models.heads.base import Head
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.imprint import refit_model
from hffsl.training.tasks import TaskResult, score_task

FOLD_COUNT = 5
NO_FOLD = -1
# Beyond this, the queries alone give a narrow interval, in a fraction of the time.
MAX_SAMPLE_COUNT = 20_000


def find_unseen_samples(
    samples: pd.DataFrame, params: Params, is_network_tuned: bool
) -> "pd.Series[bool]":
    """Return which of the served `samples` cross-validation may score. These may be none.

    The network must not have trained on them. And the folds imitate only a model with the class
    means of all its images: not a baseline, learned class weights or a fixed number of shots.
    """
    has_means = params.pretrain.method in CLASSIFICATION_METHODS
    is_imprinted = (
        has_means and params.imprint.base_weights == "means" and params.split.shots == "all"
    )
    if is_network_tuned or not is_imprinted or len(samples) > MAX_SAMPLE_COUNT:
        return pd.Series(False, samples.index)
    return samples["query"] | (samples["role"] != "base") | (params.pretrain.epochs == 0)


def assign_folds(samples: pd.DataFrame, cache: EmbeddingCache, views: str) -> "pd.Series[int]":
    """Distribute the images of each class in `samples` evenly over the folds.

    Near-duplicates and rotations of an image are in its fold. A class that has only one image, not
    counting those, gets NO_FOLD: it would have no support image.
    """
    images = samples[samples["turns"] == 0]
    embeddings = cache.embed(images, EmbeddingTransform(views))
    min_cosine = estimate_duplicate_cosine(embeddings, images["label"])
    class_rows = [rows.tolist() for rows in group_rows_by_class(images).values()]
    # The total variance of unit vectors is their mean cosine distance.
    distances = [float(embeddings[rows].var(dim=0).sum()) for rows in class_rows if len(rows) > 1]
    min_cosine = tighten_duplicate_cosine(min_cosine, float(np.median(distances or [1])))
    folds = np.empty(len(images), int)
    for rows in class_rows:
        groups = group_near_duplicates(embeddings[rows], min_cosine)
        folds[rows] = groups % FOLD_COUNT if groups.any() else NO_FOLD
    return samples["digest"].map(pd.Series(folds, images["digest"]))


class Fold(NamedTuple):
    """Queries, and their results under a head that was fitted without them."""

    task: TaskResult
    embeddings: Tensor
    head: Head


def cross_validate(
    model: Classifier,
    cache: EmbeddingCache,
    samples: pd.DataFrame,
    is_unseen: "pd.Series[bool]",
    params: ImprintParams,
) -> list[Fold]:
    """Score each image with whitening and class weights that are fitted without its fold.

    Args:
        model: Its network, its kind of head and its imbalance correction are used.
        cache: The cache for that network.
        samples: The samples of `model.classes`.
        is_unseen: The samples to score, on which the network has not trained.
        params: The settings for imprinting each fold.
    """
    if not is_unseen.any():
        return []
    folds = assign_folds(samples, cache, model.transform.views).where(is_unseen, NO_FOLD)
    return [
        score_fold(model, cache, samples[folds != fold], samples[folds == fold], params)
        for fold in sorted(set(folds) - {NO_FOLD})
    ]


def tabulate_folds(folds: Iterable[Fold]) -> pd.DataFrame:
    """Return `TaskResult.tabulate_ranks` for the queries of all `folds`, with their index."""
    empty = pd.DataFrame({"rank": np.empty(0, int), "beaten_by": np.empty(0, object)})
    return pd.concat([empty, *(fold.task.tabulate_ranks() for fold in folds)])


def score_fold(
    model: Classifier,
    cache: EmbeddingCache,
    support: pd.DataFrame,
    queries: pd.DataFrame,
    params: ImprintParams,
) -> Fold:
    """Score `queries` with whitening and class weights that are fitted to `support` alone."""
    model = refit_fold_model(model, cache, support, params)
    return Fold(*score_task(model, cache, queries.assign(query=True)), model.head)


def refit_fold_model(
    model: Classifier, cache: EmbeddingCache, support: pd.DataFrame, params: ImprintParams
) -> Classifier:
    """Return `model` refitted to `support`, with the imbalance correction that it has."""
    return refit_model(model, cache, support, params.model_copy(update={"balance": False}))

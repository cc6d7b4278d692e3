"""Whether more images would help: accuracy against the images per class, and for which classes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hffsl.config.schema import Params
from hffsl.data.split import get_class_names, select_served
from hffsl.evaluation.cross_validation import (
    NO_FOLD,
    assign_folds,
    find_unseen_samples,
    score_fold,
)
from hffsl.inference.classifier import Classifier
from hffsl.training.embedding_cache import EmbeddingCache

# A sample of this size keeps the time independent of the size of the dataset.
MAX_CLASS_COUNT = 500
MAX_SHOTS = 32
# No further fold is scored once there are this many queries, and no fold scores more than MAX.
MIN_QUERY_COUNT = 200
MAX_QUERY_COUNT = 2000
COLUMNS = ["shots", "top1", "queries", "classes"]


def compute_learning_curve(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame, params: Params, is_tuned: bool
) -> pd.DataFrame:
    """Return COLUMNS: the top-1 of `model`, imprinted anew from at most `shots` images per class.

    Every row has the same queries: those of a cross-validation, or else the held-out ones.

    Args:
        model: Its network is not retrained.
        cache: The cache for that network.
        samples: A result of `split_images`.
        params: The settings.
        is_tuned: Whether the network was fine-tuned on the support set.
    """
    samples = select_served(samples)
    samples = samples[samples["turns"] == 0].sort_values("digest")
    samples = samples[samples["label"].isin(get_class_names(samples)[:MAX_CLASS_COUNT])]
    model = replace(model, classes=get_class_names(samples))
    samples = samples[samples.groupby(["label", "query"]).cumcount() < MAX_SHOTS * 5 // 4]
    folds = pd.Series(np.where(samples["query"], 0, NO_FOLD), samples.index)
    if (is_unseen := find_unseen_samples(samples, params, is_tuned)).any():
        folds = assign_folds(samples, cache, model.transform.views).where(is_unseen, NO_FOLD)
    if (folds == NO_FOLD).all():
        return pd.DataFrame(columns=COLUMNS)
    fold_sizes = folds[folds != NO_FOLD].value_counts().sort_index()
    fold_numbers = fold_sizes.index[fold_sizes.cumsum() - fold_sizes < MIN_QUERY_COUNT]
    max_shots = int(samples.loc[folds != fold_numbers[0], "label"].value_counts().median())
    rows = []
    for shots in sorted({min(2**power, max_shots) for power in range(MAX_SHOTS.bit_length())}):
        ranks = []
        for fold in fold_numbers:
            support = samples[folds != fold].groupby("label").head(shots)
            queries = samples[folds == fold].head(MAX_QUERY_COUNT)
            task = score_fold(model, cache, support, queries, params.imprint).task
            ranks.append(task.scores.ranks)
        is_correct = np.concatenate(ranks) == 0
        rows.append((shots, round(100 * is_correct.mean(), 2), len(is_correct), len(model.classes)))
    return pd.DataFrame(rows, columns=COLUMNS)


def rank_classes_by_need(per_class: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `per_class` that have errors, with the most to gain from an image first.

    That is the error rate divided by `total_count`, the number of the class's `samples`.
    """
    table = per_class[per_class["recall"] < 100]
    counts = samples["label"].value_counts().reindex(table["label"])
    table = table.assign(total_count=counts.to_numpy())
    # The pseudocount ranks 0 of 1 below 0 of 4.
    error_rates = (table["image_count"] - table["correct_count"]) / (table["image_count"] + 1)
    return table.iloc[np.argsort(-error_rates / table["total_count"], kind="stable")]

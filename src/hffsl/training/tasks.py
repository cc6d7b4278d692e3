"""Few-shot tasks, which both epoch selection and evaluation score."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hffsl.data.split import get_class_indices, get_class_names, select_support
from hffsl.inference.classifier import Classifier
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.imprint import imprint_head
from hffsl.training.ranking import QueryScores, score_queries


class TaskResult(NamedTuple):
    queries: pd.DataFrame
    classes: list[str]
    """The classes that the queries were scored against."""
    scores: QueryScores

    def compute_balanced_accuracy(self, top: int = 1) -> float | None:
        """Return the mean of the classes' top-`top` accuracies in percent, or None for no query."""
        by_class = pd.Series(self.scores.ranks < top).groupby(self.scores.labels).mean()
        return 100 * float(by_class.mean()) if len(by_class) else None

    def tabulate_ranks(self) -> pd.DataFrame:
        """Return each query's `rank`, and in `beaten_by` the top classes that outrank its own."""
        names, index = np.array(self.classes, dtype=object), self.queries.index
        rows = zip(self.scores.negative_indices, self.scores.ranks, strict=True)
        beaten_by = pd.Series([names[row[:rank]] for row, rank in rows], index, object)
        return pd.DataFrame({"rank": self.scores.ranks, "beaten_by": beaten_by}, index)


def score_task(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame
) -> tuple[TaskResult, Tensor]:
    """Score the queries of `samples` with `model`, and also return their (N, D) embeddings."""
    queries = samples[samples["query"]]
    labels = torch.tensor(get_class_indices(queries, model.classes))
    embeddings = cache.embed(queries, model.transform)
    scores = score_queries(embeddings, labels, model.head)
    return TaskResult(queries, model.classes, scores), embeddings


def score_val_task(model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame) -> TaskResult:
    """Imprint the val classes of `samples` alone, and score their queries."""
    val = samples[samples["role"] == "val"]
    classes = get_class_names(val)
    head = imprint_head(model, cache, select_support(val), classes)
    return score_task(replace(model, head=head, classes=classes), cache, val)[0]

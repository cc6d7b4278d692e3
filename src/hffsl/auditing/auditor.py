"""Runs every check on a dataset, and tabulates the findings."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from hffsl.auditing.classes import find_duplicate_classes, find_mixed_classes
from hffsl.auditing.embeddings import (
    LabeledEmbeddings,
    center_embeddings,
    find_nearest_pairs,
    multiply_pairs,
)
from hffsl.auditing.findings import Finding, Kind, tabulate_findings
from hffsl.auditing.labels import find_misfits
from hffsl.auditing.pixel_checks import PixelChecks
from hffsl.auditing.quality import find_low_quality
from hffsl.data.index import SAME_BYTES_PREFIX
from hffsl.data.split import Dataset
from hffsl.evaluation.alignment import get_min_correlation
from hffsl.inference.classifier import Classifier
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.embedding_cache import EmbeddingCache

# The pairs of the most similar embeddings are compared: this many, plus one for every two images.
BASE_PAIR_COUNT = 2000


class Images(NamedTuple):
    files: list[str]
    labels: list[str]

    def create_finding(self, kind: Kind, row: int, other: str, score: float) -> Finding:
        return Finding(kind, self.files[row], self.labels[row], other, float(score))


def audit_dataset(
    model: Classifier,
    dataset: Dataset,
    rejected_files: Iterable[tuple[str, str]] = (),
    cache: EmbeddingCache | None = None,
) -> pd.DataFrame:
    """Return `tabulate_findings` for the images of `dataset`, of every role.

    Args:
        model: Only its network and its views are used.
        dataset: It must have `file_names`.
        rejected_files: A result of `get_rejected_files`, whose exact copies are also findings.
        cache: An existing cache for this dataset and network.
    """
    samples = dataset.samples[dataset.samples["turns"] == 0]
    digests, (indices, classes) = samples["digest"].tolist(), pd.factorize(samples["label"])
    images = Images([dataset.file_names[digest] for digest in digests], samples["label"].tolist())
    cache = cache or EmbeddingCache(dataset, model.network)
    values = center_embeddings(cache.embed(samples, EmbeddingTransform(model.transform.views)))
    embeddings = LabeledEmbeddings(values, torch.tensor(indices))
    checks = PixelChecks(dataset, model.network.preprocessing, digests)
    min_correlation = get_min_correlation(model.network.preprocessing)
    findings = [
        *_check_images(images, classes.tolist(), embeddings, checks),
        *_find_exact_copies(images, rejected_files),
        *_find_near_duplicates(images, embeddings, checks, min_correlation),
        *_check_classes(images, classes.tolist(), embeddings),
    ]
    return tabulate_findings(findings)


def _check_images(
    images: Images, classes: list[str], embeddings: LabeledEmbeddings, checks: PixelChecks
) -> Iterator[Finding]:
    """Low quality explains why an image does not resemble its class, so it is the only finding."""
    rows, causes, scores = find_low_quality(checks.measure_quality())
    for row, cause, score in zip(rows, causes, scores, strict=True):
        yield images.create_finding(Kind.LOW_QUALITY, row, cause, score)
    degraded_rows, misfits = set(rows.tolist()), (x.tolist() for x in find_misfits(embeddings))
    for row, is_outlier, nearest_class, score in zip(*misfits, strict=True):
        if row not in degraded_rows:
            kind = Kind.OUTLIER if is_outlier else Kind.LABEL_ERROR
            yield images.create_finding(
                kind, row, "" if is_outlier else classes[nearest_class], score
            )


def _find_exact_copies(images: Images, rejected: Iterable[tuple[str, str]]) -> Iterator[Finding]:
    rows = {SAME_BYTES_PREFIX + file: row for row, file in enumerate(images.files)}
    for file, reason in rejected:
        if reason in rows:
            yield images.create_finding(Kind.NEAR_DUPLICATE, rows[reason], file, 1)


def _find_near_duplicates(
    images: Images, embeddings: LabeledEmbeddings, checks: PixelChecks, min_correlation: float
) -> Iterator[Finding]:
    pairs = find_nearest_pairs(embeddings.values, 2)
    order = multiply_pairs(embeddings.values, pairs).argsort(descending=True, stable=True)
    pairs = pairs[order.numpy()[: BASE_PAIR_COUNT + len(images.files) // 2]]
    correlations = checks.compare_pairs(pairs)
    for index in np.flatnonzero(correlations >= min_correlation):
        row, other = sorted(pairs[index], key=images.files.__getitem__)
        other_file = images.files[other]
        yield images.create_finding(Kind.NEAR_DUPLICATE, row, other_file, correlations[index])


def _check_classes(
    images: Images, classes: list[str], embeddings: LabeledEmbeddings
) -> Iterator[Finding]:
    for pair, score in zip(*(x.tolist() for x in find_duplicate_classes(embeddings)), strict=True):
        label, other = sorted(classes[index] for index in pair)
        yield Finding(Kind.DUPLICATE_CLASS, "", label, other, score)
    for pair, score in zip(*(x.tolist() for x in find_mixed_classes(embeddings)), strict=True):
        row, other_row = sorted(pair, key=images.files.__getitem__)
        yield images.create_finding(Kind.MIXED_CLASS, row, images.files[other_row], score)

import numpy as np
import pytest

from hffsl.models.arrays import normalize_rows
from hffsl.models.heads.cosine import CosineHead

DIMENSION = 2000


def imprint_clusters(image_counts, noise_stds):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(image_counts)), image_counts)
    centers = generator.normal(size=(len(image_counts), DIMENSION))[labels]
    noise = np.array(noise_stds)[labels, None] * generator.normal(size=centers.shape)
    batch = normalize_rows(centers + noise).astype(np.float32), labels
    return CosineHead(np.empty((0, DIMENSION), np.float32)).add_embeddings([batch], len(noise_stds))


def test_compactness_is_difference_from_mean_squared_norm_of_class_means():
    head = imprint_clusters([5, 5], [0.5, 1])
    squares = [(1 + std**2 / 5) / (1 + std**2) for std in (0.5, 1)]
    assert head.compactness == pytest.approx(squares - np.mean(squares), abs=0.01)


def test_compactness_does_not_depend_on_class_size():
    head = imprint_clusters([1, 2, 3, 5, 20, 50], [1] * 6)
    assert head.compactness == pytest.approx(0, abs=0.02)


def test_compactness_is_zero_without_statistics():
    assert not CosineHead(np.eye(3, dtype=np.float32)).compactness.any()

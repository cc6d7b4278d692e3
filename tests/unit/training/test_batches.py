import numpy as np
import pytest
import torch

from hffsl.config.schema import AugmentParams
from hffsl.training.batches import TrainingSet, create_epoch_sampler
from tests.support.models import CPU


def sample_epoch(sampler):
    return np.concatenate([next(sampler) for _ in range(sampler.steps_per_epoch)])


def test_epoch_includes_all_primary_examples_and_resamples_replayed_examples():
    torch.manual_seed(0)
    sampler = create_epoch_sampler(np.arange(100) < 10, batch_size=5, replay=1.5)
    first_epoch, second_epoch = sample_epoch(sampler), sample_epoch(sampler)
    assert len(set(first_epoch)) == len(first_epoch) == 25
    assert set(first_epoch) >= set(range(10))
    assert set(first_epoch) != set(second_epoch)


def test_epoch_with_labels_samples_classes_uniformly():
    torch.manual_seed(0)
    labels = np.repeat([0, 1, 2], [2900, 99, 1])
    indices = sample_epoch(create_epoch_sampler(np.ones(3000, bool), 100, labels=labels))
    assert np.bincount(labels[indices]) == pytest.approx([1000] * 3, abs=100)


def test_epoch_with_equal_class_sizes_repeats_no_example():
    sampler = create_epoch_sampler(np.arange(40) < 20, 8, replay=1, labels=np.arange(40) // 4)
    assert sorted(sample_epoch(sampler)) == list(range(40))


def test_preload_copies_pixels_within_byte_limit_and_keeps_batches():
    pixels, fetched_rows = np.arange(40 * 64, dtype=np.uint8).reshape(40, 8, 8, 1) % 251, []

    def fetch_pixels(rows):
        fetched_rows.extend(rows)
        return torch.from_numpy(pixels[rows])

    def make_batch(training_set):
        torch.manual_seed(0)
        return training_set.load_batch(np.array([3, 0, 2]), slice(0, 3), AugmentParams(), CPU)

    training_set = TrainingSet(fetch_pixels, np.array([30, 7, 30, 13]), np.arange(4), np.arange(4))
    required_bytes = 3 * 64  # Three distinct 8 x 8 images.
    assert training_set.preload(CPU, required_bytes - 1) is training_set
    expected, preloaded = make_batch(training_set), training_set.preload(CPU, required_bytes)
    fetched_rows.clear()
    torch.testing.assert_close(make_batch(preloaded), expected)
    assert not fetched_rows

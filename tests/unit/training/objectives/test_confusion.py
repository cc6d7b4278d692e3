"""The sparse confusion matrix of Confusable Learning."""

import torch

from hffsl.training.objectives.episodic import ConfusionMatrix

EMBEDDING_DIM = 2
# A float32 class mean, and 16 entries of an int64 class index and a float32 value.
BYTES_PER_CLASS = 4 * EMBEDDING_DIM + 16 * (8 + 4)


def measure_storage_bytes(class_count):
    """Return the bytes that all tensors of a `ConfusionMatrix` hold after one update.

    The storage is measured, not the shape: a view keeps all of its base tensor allocated.
    """
    torch.manual_seed(0)
    confusion = ConfusionMatrix(class_count, EMBEDDING_DIM)
    support, queries = torch.randn(2, 4, 3, EMBEDDING_DIM)
    confusion.update(torch.arange(4), support, queries)
    assert confusion.rates.shape == (class_count, 16)
    assert confusion.rates[:4].all()
    return sum(tensor.untyped_storage().nbytes() for tensor in vars(confusion).values())


def test_confusion_memory_is_linear_in_class_count():
    # The smaller count comes first, so that quadratic growth fails before it allocates 40 GB.
    for class_count in (1_000, 100_000):
        assert measure_storage_bytes(class_count) == class_count * BYTES_PER_CLASS

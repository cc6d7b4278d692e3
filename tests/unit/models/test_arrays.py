import numpy as np
import pytest
import torch

from hffsl.models.arrays import compute_softmax, find_top_k, normalize_rows


@pytest.mark.parametrize(("column_count", "k"), [(1, 1), (50, 11), (1440, 11), (40_013, 3)])
def test_find_top_k_matches_sort(column_count, k):
    values = np.random.default_rng(0).permutation(7 * column_count).reshape(7, -1).astype("f")
    values[0, -1] = 1e9  # In the remainder that fills no group.
    assert find_top_k(values, k).tolist() == np.argsort(-values)[:, :k].tolist()


@pytest.mark.parametrize(
    ("function", "reference"),
    [(normalize_rows, torch.nn.functional.normalize), (compute_softmax, torch.nn.Softmax(1))],
)
def test_arrays_and_tensors_give_result_of_torch(function, reference):
    values = torch.tensor([[0, 0, 0], [1, -2, 0.5], [900, -900, 899]])
    torch.testing.assert_close(function(values), reference(values))
    torch.testing.assert_close(function(values.numpy()), reference(values).numpy())

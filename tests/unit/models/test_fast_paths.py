"""The CPU fast paths for max pooling and linear layers."""

from unittest.mock import patch

import pytest
import torch

from hffsl.models import fast_paths


@pytest.mark.parametrize("map_size", [6, 7])
def test_cpu_fast_paths_replace_pooling_and_linear_layers_and_match_torch(map_size):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.Linear(3, 5))
    feature_maps = torch.randn(2, 4, map_size, map_size)
    with (
        patch.object(fast_paths, "_max_pool_2x2", wraps=fast_paths._max_pool_2x2) as pooling,
        patch.object(
            fast_paths, "_linear_as_convolution", wraps=fast_paths._linear_as_convolution
        ) as linear,
        fast_paths.CpuFastPaths(),
    ):
        output = layers(feature_maps)
    assert (pooling.call_count, linear.call_count) == (1, 1)
    assert torch.allclose(output, layers(feature_maps), atol=1e-6)

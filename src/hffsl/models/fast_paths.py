"""Optimizations that intercept torch calls, and so need no change to a backbone's code."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, maximum
from torch.nn.functional import conv2d, linear, max_pool2d
from torch.overrides import TorchFunctionMode

type Function = Callable[..., object]
type Arguments = tuple[Any, ...]
type Keywords = dict[str, Any] | None

POOL_2X2 = {"stride": 2, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
INITIALIZERS = ("uniform_", "normal_", "kaiming_uniform_", "trunc_normal_", "erfinv_")


class SkipWeightInitialization(TorchFunctionMode):
    """Skips random initialization, which takes seconds, for weights that will be loaded."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords = None
    ) -> object:
        if getattr(func, "__name__", "") in INITIALIZERS:
            return args[0] if args else (kwargs or {})["tensor"]
        return func(*args, **kwargs or {})


class CpuFastPaths(TorchFunctionMode):
    """Replaces CPU inference operations with faster equivalents."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords = None
    ) -> object:
        if func is linear and not kwargs and args[0].is_cpu and args[0].ndim > 2:
            return _linear_as_convolution(*args)
        if func is max_pool2d and args[1:] == (2,) and kwargs == POOL_2X2 and args[0].is_cpu:
            return _max_pool_2x2(args[0])
        return func(*args, **kwargs or {})


def _linear_as_convolution(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Linear layers go to MKL, which is half as fast as oneDNN on some of AMD's processors."""
    column = tokens.reshape(1, -1, 1, tokens.shape[-1]).permute(0, 3, 1, 2)
    result = conv2d(column, weight[:, :, None, None], bias)
    return result.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


def _max_pool_2x2(features: Tensor) -> Tensor:
    """torch's own max pooling also computes the indices of the maxima."""
    rows = maximum(features[..., :-1:2, :], features[..., 1::2, :])
    return maximum(rows[..., :-1:2], rows[..., 1::2])

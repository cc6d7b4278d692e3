"""Recognize thousands of image classes from a few images each."""

from importlib import import_module
from typing import TYPE_CHECKING

from hffsl.errors import HffslError

if TYPE_CHECKING:
    from hffsl.api import audit, fit
    from hffsl.evaluating import evaluate
    from hffsl.loading import load, load_onnx

__all__ = ["HffslError", "audit", "evaluate", "fit", "load", "load_onnx"]
_MODULES = {"audit": "api", "evaluate": "evaluating", "fit": "api"}


def __getattr__(name: str) -> object:
    """Import the public functions on first use, because torch takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module 'hffsl' has no attribute {name!r}")
    return getattr(import_module(f"hffsl.{_MODULES.get(name, 'loading')}"), name)


def __dir__() -> list[str]:
    return __all__

"""Part discovery from class labels alone, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from pdisco_jax.runtime.errors import UserError

if TYPE_CHECKING:
    from pdisco_jax.config.files import get_config
    from pdisco_jax.data.in_memory import dataset
    from pdisco_jax.inference.predictor import load
    from pdisco_jax.workflows.evaluate import evaluate
    from pdisco_jax.workflows.score import score
    from pdisco_jax.workflows.train import train

__all__ = ["UserError", "dataset", "evaluate", "get_config", "load", "score", "train"]

_MODULES = {"get_config": "config.files", "dataset": "data.in_memory", "load": "inference.predictor"}


def __getattr__(name: str) -> Any:
    """Imports each name at its first use, so that the command's help and `make setup` need no JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, f'workflows.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__

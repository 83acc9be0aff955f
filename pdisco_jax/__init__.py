"""Part discovery from class labels alone, in JAX."""

import os
from typing import TYPE_CHECKING

from pdisco_jax.errors import UserError

if TYPE_CHECKING:
    from pdisco_jax.prediction.predictor import Predictor

__all__ = ["UserError", "load"]


def load(
    source: str | os.PathLike, precision: str = "auto", attention: str = "auto", num_devices: int = 0
) -> "Predictor":
    """Opens a run, a model folder, a PyTorch checkpoint or a Hugging Face id, ready to `predict`."""
    # Imported here so that the command line's help, and `make setup`, need no JAX.
    from pdisco_jax.prediction.predictor import Predictor
    from pdisco_jax.weights.loading import load_model

    return Predictor(load_model(os.fspath(source)), precision, attention, num_devices)

"""Writes any weights that we can open as our model folder, or in the authors' PyTorch layout."""

import dataclasses
import logging
from collections.abc import Sequence

from etils import epath

from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path, atomically, refuse_existing
from pdisco_jax.weights import authors, dinov2, key_table
from pdisco_jax.weights.loading import Backbone, load_weights
from pdisco_jax.weights.model import save_model
from pdisco_jax.weights.tensors import FILE_SUFFIXES, WEIGHTS_FILE, Tensors, write_tensors

log = logging.getLogger(__name__)


def convert(
    source: str, destination: epath.PathLike, to_torch: bool = False, class_names: Sequence[str] | None = None
) -> None:
    """A backbone alone is written in timm's layout either way, which `model.backbone` reads."""
    destination = as_path(destination)
    refuse_existing(destination)
    weights = load_weights(source)
    if class_names and (to_torch or isinstance(weights, Backbone)):
        raise UserError("Only a model folder can hold class names. Leave out --data.")

    if isinstance(weights, Backbone):
        _write_state_dict(key_table.to_torch(dinov2.key_table(weights.spec), weights.params), destination)
    elif to_torch:
        _write_state_dict(authors.to_torch(weights), destination)
        log.info("In the authors' code, build the model with %s.", authors.flags(weights))
    elif _names_a_file(destination):
        raise UserError(f"A model is a folder, unlike {destination}. For PyTorch's layout, add --to torch.")
    else:
        if class_names:
            weights = dataclasses.replace(weights, class_names=weights.names_for(class_names))
        save_model(weights, destination)


def _names_a_file(destination: epath.Path) -> bool:
    return destination.suffix.lower() in FILE_SUFFIXES


def _write_state_dict(tensors: Tensors, destination: epath.Path) -> None:
    if _names_a_file(destination):
        write_tensors(destination, tensors)
    else:
        with atomically(destination) as draft:
            write_tensors(draft / WEIGHTS_FILE, tensors)

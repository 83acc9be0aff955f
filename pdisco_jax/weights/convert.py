"""Writes any weights that we can open as our model folder, or in the authors' PyTorch layout."""

import dataclasses
import logging
from collections.abc import Sequence

from etils import epath

from pdisco_jax.config import check_image_size
from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path, atomically, refuse_existing
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.methods.prototypes.head import PrototypeHead
from pdisco_jax.weights import authors, prototype_authors
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.loading import load_weights
from pdisco_jax.weights.model import Model, save_model
from pdisco_jax.weights.tensors import FILE_SUFFIXES, TORCH_SUFFIXES, WEIGHTS_FILE, Tensors, write_tensors

log = logging.getLogger(__name__)


def convert(
    source: str,
    destination: epath.PathLike,
    to_torch: bool = False,
    class_names: Sequence[str] | None = None,
    image_size: int | None = None,
) -> None:
    """A backbone alone is written in timm's layout either way, which `model.backbone` reads."""
    destination = as_path(destination)
    refuse_existing(destination)
    weights = load_weights(source)
    if class_names and (to_torch or isinstance(weights, Backbone)):
        raise UserError("Only a model folder can hold class names. Leave out --data.")

    if image_size:
        weights = _resized(weights, image_size)

    if isinstance(weights, Backbone):
        _write_state_dict(weights.to_torch(), destination)
    elif to_torch:
        _write_for_the_authors(weights, destination)
    elif _names_a_file(destination):
        raise UserError(f"A model is a folder, unlike {destination}. For PyTorch's layout, add --to torch.")
    else:
        if class_names:
            weights = dataclasses.replace(weights, class_names=weights.names_for(class_names))
        save_model(weights, destination)


def _resized(weights: Model | Backbone, image_size: int) -> Model | Backbone:
    check_image_size(image_size)
    if isinstance(weights, Backbone):
        return weights.resized(image_size)
    spec, params = Backbone(weights.backbone, weights.params).resized(image_size)
    return dataclasses.replace(weights, backbone=spec, params=params)


def _write_for_the_authors(model: Model, destination: epath.Path) -> None:
    if isinstance(model.head, PartHead):
        _write_state_dict(authors.to_torch(model), destination)
        log.info("In the authors' code, build the model with %s.", authors.flags(model))
    elif not isinstance(model.head, PrototypeHead):
        raise UserError(
            f"Only PDiscoFormer, PDiscoNet and part prototypes convert to PyTorch, not {model.method}."
        )
    elif destination.suffix.lower() not in TORCH_SUFFIXES:
        raise UserError(
            "The authors keep part prototypes, with their settings, in a ckpt.pth. Name a .pth file."
        )
    else:
        write_tensors(destination, *prototype_authors.to_torch(model))


def _names_a_file(destination: epath.Path) -> bool:
    return destination.suffix.lower() in FILE_SUFFIXES


def _write_state_dict(tensors: Tensors, destination: epath.Path) -> None:
    if _names_a_file(destination):
        write_tensors(destination, tensors)
    else:
        with atomically(destination) as draft:
            write_tensors(draft / WEIGHTS_FILE, tensors)

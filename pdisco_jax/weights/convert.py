"""Writes any weights that we can open as our model folder, or in the authors' PyTorch layout."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.config.settings import check_setting
from pdisco_jax.data.views import UNNORMALISED, Normalisation
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.methods.prototypes.head import PrototypeHead
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path, atomically, refuse_existing, write_json
from pdisco_jax.weights import authors, prototype_authors
from pdisco_jax.weights.backbone import Backbone, timm_config, timm_name
from pdisco_jax.weights.card import model_card
from pdisco_jax.weights.formats import CONFIG_FILE
from pdisco_jax.weights.loading import load_weights
from pdisco_jax.weights.model import backbone_of, save_model
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import FILE_SUFFIXES, TORCH_SUFFIXES, WEIGHTS_FILE, Tensors, write_tensors
from pdisco_jax.weights.vit import TIMM_SIZES

log = logging.getLogger(__name__)


def convert(
    source: str,
    destination: epath.PathLike,
    to: str = "jax",
    class_names: Sequence[str] | None = None,
    image_size: int | None = None,
    method: str | None = None,
) -> None:
    """A backbone alone is written in timm's layout either way, which `model.backbone` reads."""
    destination = as_path(destination)
    refuse_existing(destination)
    weights = load_weights(source, method)
    if to == "backbone" and isinstance(weights, PartModel):
        weights = backbone_of(weights)
    if class_names and (to != "jax" or isinstance(weights, Backbone)):
        raise UserError("Only a model folder can hold class names. Leave out --data.")

    if image_size:
        weights = _resized(weights, image_size)

    if isinstance(weights, Backbone):
        if _names_a_file(destination) and not _stands_alone(weights):
            raise UserError(f"This backbone needs a {CONFIG_FILE} beside it. Name a folder, and not a file.")
        _write_state_dict(weights.to_torch(), destination, timm_config(weights.spec))
    elif to == "torch":
        _write_for_the_authors(weights, destination)
        if weights.localizer:
            log.warning(
                "The authors' model has no second look and no outline, so both are left out. Give it each "
                "object's crop (`model.preprocess`) for the same labels. Its parts will spill over the edges."
            )
    elif _names_a_file(destination):
        raise UserError(f"A model is a folder, unlike {destination}. For PyTorch's layout, add --to torch.")
    else:
        if class_names and len(class_names) != (count := weights.network.head.num_classes):
            raise UserError(
                f"The model has {count} classes, and {len(class_names)} names were given. Give one for each "
                "class that it was trained on."
            )
        if class_names:
            weights = weights.replace(class_names=tuple(class_names))
        save_model(weights, destination, model_card(weights))


def _resized(weights: PartModel | Backbone, image_size: int) -> PartModel | Backbone:
    check_setting("data.image_size", image_size)
    if isinstance(weights, Backbone):
        return weights.resized(image_size)
    spec, params = weights.network.spec.resized(weights.params, image_size)
    network = dataclasses.replace(weights.network, backbone=weights.network.backbone.clone(spec=spec))
    return weights.replace(network=network, params=params)


def _write_for_the_authors(model: PartModel, destination: epath.Path) -> None:
    if model.parts.merged:
        raise UserError(
            "The authors' model cannot merge or drop parts. Convert the model that this was edited from."
        )
    if type(model.network.head) is PartHead:  # a subclass may hold more than the authors' layout can
        tensors, spec = authors.to_torch(model), model.network.spec
        if destination.suffix.lower() == ".pt":
            # These are their snapshot's fields, of which evaluation reads the first.
            write_tensors(
                destination, tensors, "model_state", optimizer_state={}, scaler_state={}, finished_epoch=0
            )
        else:
            _write_state_dict(tensors, destination, authors.hub_config(model) | timm_config(spec))
        log.info("In the authors' code, build the model with %s.", authors.flags(model))
        if isinstance(spec, ViTSpec) and not spec.origin and spec.width not in TIMM_SIZES:
            log.warning("No ViT of timm's has a width of %d, so that --model_arch does not fit.", spec.width)
        if not _names_a_file(destination):
            log.info(
                "Give `from_pretrained` timm_backbone=%r, input_size=%d.", timm_name(spec), spec.image_size
            )
        if model.network.normalisation not in (Normalisation(), UNNORMALISED):
            log.warning(
                "Their code normalises as for ImageNet. Change that to %s.", model.network.normalisation
            )
    elif type(model.network.head) is not PrototypeHead:
        raise UserError("Only PDiscoFormer's, PDiscoNet's and part prototypes' heads have a PyTorch form.")
    elif destination.suffix.lower() not in TORCH_SUFFIXES:
        raise UserError("The authors keep part prototypes in a ckpt.pth. Name a .pth file.")
    else:
        tensors, hparams = prototype_authors.to_torch(model)
        write_tensors(destination, tensors, "state_dict", hparams=hparams)


def _stands_alone(backbone: Backbone) -> bool:
    """Whether its tensors alone would be read as the same backbone."""
    try:
        read = Backbone.from_torch(backbone.to_torch(), Settings()).spec
    except UserError:
        return False
    return all(
        getattr(read, x, 0) == getattr(backbone.spec, x, 0) for x in ("mean", "std", "heads", "norm_epsilon")
    )


def _names_a_file(destination: epath.Path) -> bool:
    return destination.suffix.lower() in FILE_SUFFIXES


def _write_state_dict(tensors: Tensors, destination: epath.Path, config: dict[str, Any]) -> None:
    if _names_a_file(destination):
        write_tensors(destination, tensors)
    else:
        with atomically(destination) as draft:
            write_tensors(draft / WEIGHTS_FILE, tensors)
            write_json(draft / CONFIG_FILE, config)

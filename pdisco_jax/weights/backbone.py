"""A pretrained backbone of any family: to and from PyTorch, and fitted to a config."""

import importlib
import logging
import re
from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params, Spec
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.weights import key_table
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import Tensors
from pdisco_jax.weights.vit_layouts import to_timm_dinov3

log = logging.getLogger(__name__)

# Modules beside this one, each with `SPEC`, `ANCHOR`, `recognise`, `timm_name` and `key_table`.
_FAMILY_NAMES = ("vit", "resnet", "convnext")
FAMILIES: dict[str, Any] = {name: importlib.import_module(f"{__package__}.{name}") for name in _FAMILY_NAMES}
# What may stand at the top of a backbone's keys and not be part of it. Anything else unknown is an error.
_HEAD = re.compile(
    r"(\w*(head|classifier|pooler|projector|predictor|decoder|loss|criterion)\w*|fc\d?|linear)\."
)


def family_of(kind: str) -> Any:
    return {family.SPEC.kind: family for family in FAMILIES.values()}[kind]


def recognise(tensors: Tensors, settings: Settings) -> tuple[Spec, Tensors]:
    """The architecture in a state dict, and the state dict in the layout of its key table."""
    family = next(x for x in FAMILIES.values() if any(re.fullmatch(x.ANCHOR, key) for key in tensors))
    spec, tensors = family.recognise(tensors, settings)
    return spec.replace(**settings.pretraining), tensors


def timm_name(spec: Spec) -> str:
    """The architecture that timm builds for these weights, if they have a usual size."""
    return (
        spec.origin[5:].partition("@")[0]
        if spec.origin.startswith("timm/")
        else family_of(spec.kind).timm_name(spec)
    )


def timm_config(spec: Spec) -> dict[str, Any]:
    """What shapes do not tell, for the `config.json` beside weights in timm's layout."""
    about = {"mean": spec.mean, "std": spec.std, "license": spec.licence}
    heads = (
        {"model_args": {"num_heads": spec.heads}, "layer_norm_eps": getattr(spec, "norm_epsilon", 0)}
        if spec.heads
        else {}
    )
    return {"architecture": timm_name(spec).partition(".")[0], "pretrained_cfg": about, **heads}


def rows_of(spec: Spec) -> list[key_table.Row]:
    return family_of(spec.kind).key_table(spec)


class Backbone(NamedTuple):
    spec: Spec
    params: Params

    @classmethod
    def from_torch(cls, tensors: Tensors, settings: Settings) -> Self:
        heads = {key for key in tensors if _HEAD.match(key)}
        spec, tensors = recognise({key: x for key, x in tensors.items() if key not in heads}, settings)
        params = key_table.from_torch(rows_of(spec), tensors)
        if names := {key.partition(".")[0] for key in heads}:
            log.info("Leaving out what lies beside the backbone: %s.", some_of(names))
        return cls(spec, params)

    def to_torch(self) -> Tensors:
        """In timm's layout."""
        spec: Any = self.spec
        tensors = key_table.to_torch(rows_of(spec), self.params)
        return to_timm_dinov3(tensors, spec.swiglu) if getattr(spec, "rotary", False) else tensors

    def resized(self, image_size: int) -> "Backbone":
        return Backbone(*self.spec.resized(self.params, image_size))

    def fitted_to(self, config: ConfigDict) -> "Backbone":
        (spec, params), model = self.resized(config.data.image_size), config.model
        for key, choices in (("backbone_output", spec.outputs), ("backbone_mode", spec.modes)):
            if model[key] not in choices:
                raise UserError(f"model.{key} is {model[key]!r}, and this backbone has {', '.join(choices)}.")
        spec, params = spec.with_output(params, model.backbone_output)
        if model.inserted_blocks != spec.inserted:  # a trained model has its own already
            spec, params = spec.expanded(params, model.inserted_blocks)
        return Backbone(spec, params)

"""A pretrained backbone of any family: to and from PyTorch, and fitted to a config."""

import importlib
from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params, Spec
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.weights import key_table
from pdisco_jax.weights.tensors import Tensors

# Modules beside this one, each with `SPEC`, `matches`, `to_timm_layout`, `infer_spec` and `key_table`.
_FAMILY_NAMES = ("dinov2", "resnet")
FAMILIES: dict[str, Any] = {name: importlib.import_module(f"{__package__}.{name}") for name in _FAMILY_NAMES}


def family_of(kind: str) -> Any:
    return {family.SPEC.kind: family for family in FAMILIES.values()}[kind]


def recognise(tensors: Tensors) -> tuple[Spec, Tensors]:
    """The architecture in a state dict, and the state dict in timm's layout."""
    for family in FAMILIES.values():
        if family.matches(tensors):
            return family.infer_spec(tensors := family.to_timm_layout(tensors)), tensors
    raise UserError(
        f"The checkpoint is of no known family ({', '.join(FAMILIES)}). It has {some_of(tensors)}."
    )


def rows_of(spec: Spec) -> list[key_table.Row]:
    return family_of(spec.kind).key_table(spec)


class Backbone(NamedTuple):
    spec: Spec
    params: Params

    @classmethod
    def from_torch(cls, tensors: Tensors) -> Self:
        spec, tensors = recognise(tensors)
        return cls(spec, key_table.from_torch(rows_of(spec), tensors))

    def to_torch(self) -> Tensors:
        return key_table.to_torch(rows_of(self.spec), self.params)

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

"""A pretrained backbone of either kind: to and from PyTorch, and fitted to a config."""

import dataclasses
from typing import NamedTuple, Self

from ml_collections import ConfigDict

from pdisco_jax.backbones import ResNetSpec, Spec
from pdisco_jax.errors import UserError
from pdisco_jax.methods.network import Params
from pdisco_jax.weights import dinov2, key_table, resnet
from pdisco_jax.weights.tensors import Tensors


def rows_of(spec: Spec) -> list[key_table.Row]:
    return resnet.key_table(spec) if isinstance(spec, ResNetSpec) else dinov2.key_table(spec)


class Backbone(NamedTuple):
    spec: Spec
    params: Params

    @classmethod
    def from_torch(cls, tensors: Tensors) -> Self:
        spec: Spec
        if resnet.is_resnet(tensors):
            spec = resnet.infer_spec(tensors := resnet.without_ignored(tensors))
        else:
            spec = dinov2.infer_spec(tensors := dinov2.to_timm_layout(tensors))
        return cls(spec, key_table.from_torch(rows_of(spec), tensors))

    def to_torch(self) -> Tensors:
        return key_table.to_torch(rows_of(self.spec), self.params)

    def resized(self, image_size: int) -> "Backbone":
        if isinstance(self.spec, ResNetSpec):
            return Backbone(dataclasses.replace(self.spec, image_size=image_size), self.params)
        return Backbone(*dinov2.resize(self.spec, self.params, image_size))

    def fitted_to(self, config: ConfigDict) -> "Backbone":
        (spec, params), model = self.resized(config.data.image_size), config.model
        outputs = (
            ("final", "stage3", "joined", "joined_at_corners")
            if isinstance(spec, ResNetSpec)
            else ("final", "keys")
        )
        if (output := model.backbone_output) not in outputs:
            raise UserError(
                f"model.backbone_output is {output!r}, and this backbone has {', '.join(outputs)}."
            )
        if not isinstance(spec, ResNetSpec):
            return Backbone(
                *dinov2.expand(dataclasses.replace(spec, output=output), params, model.inserted_blocks)
            )

        if model.inserted_blocks or model.backbone_mode == "tokens":
            raise UserError("A ResNet needs model.backbone_mode=full or frozen, and model.inserted_blocks=0.")
        if output == "stage3":
            spec, output = dataclasses.replace(spec, depths=spec.depths[:3]), "final"
        return Backbone(
            dataclasses.replace(spec, output=output), {row.name: params[row.name] for row in rows_of(spec)}
        )

"""The `ckpt.pth` of the part prototypes' release."""

from typing import Any

import numpy as np

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.vit import SIZES, ViTSpec
from pdisco_jax.methods.network import Network
from pdisco_jax.methods.prototypes.head import PrototypeHead
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights import key_table, vit
from pdisco_jax.weights.key_table import Row, side_of
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import Tensors
from pdisco_jax.weights.torch_files import HPARAMS
from pdisco_jax.weights.vit_layouts import to_meta_dinov2

BACKBONE = "backbone.dino."
_IMAGE_SIZE = 224
_PRETRAINED = SIZES["base"]  # whose depth and grid ViT-S shares


def has_head(tensors: Tensors) -> bool:
    return "prototypes" in tensors and any(key.startswith(BACKBONE) for key in tensors)


def from_torch(tensors: Tensors) -> PartModel:
    settings = {key.removeprefix(HPARAMS): x.item() for key, x in tensors.items() if key.startswith(HPARAMS)}
    weights = {key.removeprefix(BACKBONE): x for key, x in tensors.items() if not key.startswith(HPARAMS)}
    spec, weights = vit.recognise(weights, Settings())
    spec = spec.replace(inserted=int(settings.get("num_splits", max(spec.depth - _PRETRAINED.depth, 0))))
    head = PrototypeHead(
        num_parts=side_of(weights, "prototypes", 1),
        num_classes=side_of(weights, "prototypes", 0) - 1,
        temperature=settings.get("temperature", PrototypeHead.temperature),
    )
    spec, params = spec.resized(key_table.from_torch(_key_table(spec, head), weights), _IMAGE_SIZE)
    return PartModel(Network(spec.module(Compute()), head, framing="box"), params, method="prototypes")


def to_torch(model: PartModel) -> tuple[Tensors, dict[str, Any]]:
    """The state dict, and the `hparams` that their evaluation reads."""
    spec, head = model.network.spec, model.network.head
    assert isinstance(head, PrototypeHead)
    if head.concepts:
        raise UserError("The authors' code has no concept bottleneck, so this model has no form there.")
    if not (
        isinstance(spec, ViTSpec)
        and spec.registers
        and not (spec.swiglu or spec.rotary)
        and spec.image_size == _IMAGE_SIZE
    ):
        raise UserError(f"The authors' code takes only DINOv2 with registers, at {_IMAGE_SIZE} pixels.")
    if spec.width > _PRETRAINED.width:
        raise UserError("The authors' code takes only ViT-S and ViT-B.")
    # Their position table is finer, so it gets values that resample exactly to ours.
    spec, params = spec.resampled(model.params, np.linalg.pinv(spec.resampling(_PRETRAINED.grid, spec.grid)))
    tensors = key_table.to_torch(_key_table(spec, head), params)
    own = {row.key: tensors.pop(row.key) for row in _head_rows(spec, head)}
    settings = {
        "backbone": "dinov2_vits14" if spec.width < _PRETRAINED.width else "dinov2_vitb14",
        "num_splits": spec.inserted,
        "num_prototypes": head.num_parts,
        "temperature": head.temperature,
        "gamma": 0.99,
        "sa_initial_value": 0.2,
        "dataset": "CUB",  # the only one that their evaluation takes
        "data_root": "datasets",
        "log_dir": "logs",
    }
    return {BACKBONE + key: x for key, x in to_meta_dinov2(tensors).items()} | own, settings


def _key_table(spec: ViTSpec, head: PrototypeHead) -> list[Row]:
    return [*vit.key_table(spec), *_head_rows(spec, head)]


def _head_rows(spec: ViTSpec, head: PrototypeHead) -> list[Row]:
    weights = head.num_classes, head.num_parts
    prototypes = head.num_classes + 1, head.num_parts, spec.width
    return [
        Row("head/prototypes", "prototypes", prototypes, prototypes),
        Row("head/classifier", "classifier.weights", weights, weights),
    ]

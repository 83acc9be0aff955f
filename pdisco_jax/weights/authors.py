"""The authors' checkpoints: a timm ViT at the top level, with PDiscoFormer's or PDiscoNet's head."""

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.weights import dinov2, key_table
from pdisco_jax.weights.key_table import Row, matrix, side_of
from pdisco_jax.weights.model import Model
from pdisco_jax.weights.tensors import Tensors

_PROTOTYPES = "fc_landmarks.weight"
_CLASSIFIER = "fc_class_landmarks.weight"


def has_head(tensors: Tensors) -> bool:
    return _PROTOTYPES in tensors or _CLASSIFIER in tensors


def from_torch(tensors: Tensors) -> Model:
    spec = dinov2.infer_spec(tensors)
    if "modulation" in tensors:
        modulation = "scale"
    else:
        modulation = "layer_norm" if any(key.startswith("modulation.") for key in tensors) else "none"
    head = PartHead(
        num_parts=side_of(tensors, _PROTOTYPES, 0) - 1,
        num_classes=side_of(tensors, _CLASSIFIER, 0),
        modulation=modulation,
        gumbel=modulation != "scale",  # PDiscoNet has a plain softmax
    )
    return Model("pdiscoformer", spec, head, key_table.from_torch(_key_table(spec, head), tensors))


def to_torch(model: Model) -> Tensors:
    assert isinstance(model.head, PartHead)
    return key_table.to_torch(_key_table(model.backbone, model.head), model.params)


def flags(model: Model) -> str:
    """The authors' options that a state dict cannot carry."""
    head = model.head
    modulation = {"scale": "original"}.get(head.modulation, head.modulation)
    words = [
        f"--num_parts {head.num_parts} --image_size {model.backbone.image_size}",
        f"--modulation_type {modulation}",
        "--gumbel_softmax" * head.gumbel,
        "--gumbel_softmax_hard" * head.hard_maps,
        f"--gumbel_softmax_temperature {head.temperature}" * (head.temperature != 1),
    ]
    return " ".join(filter(None, words))


def _key_table(spec: ViTSpec, head: PartHead) -> list[Row]:
    width, channels = spec.width, head.num_parts + 1
    modulation = {
        "layer_norm": [
            matrix("head/modulation_scale", "modulation.weight", channels, width),
            matrix("head/modulation_bias", "modulation.bias", channels, width),
        ],
        "scale": [
            Row("head/modulation_scale", "modulation", (1, width, channels), (channels, width), (0, 2, 1))
        ],
        "none": [],
    }
    return [
        *dinov2.key_table(spec),
        Row("head/prototypes", _PROTOTYPES, (channels, width, 1, 1), (channels, width)),
        *modulation[head.modulation],
        matrix("head/classifier", _CLASSIFIER, width, head.num_classes),
    ]

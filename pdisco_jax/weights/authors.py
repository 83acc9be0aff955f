"""PDiscoFormer's and PDiscoNet's checkpoints: a backbone at the top level, with the head beside it."""

import logging
from typing import Any

import numpy as np

from pdisco_jax.backbones.base import Spec
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.data.views import UNNORMALISED, Normalisation
from pdisco_jax.methods.network import Network
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights import key_table
from pdisco_jax.weights.backbone import recognise, rows_of, timm_name
from pdisco_jax.weights.key_table import Row, matrix, side_of
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import Tensors

log = logging.getLogger(__name__)

_RESNET_SIZE = 448  # on birds. A ResNet's shapes do not tell it
_UNUSED_NORM = "batchnorm."  # only PDiscoNet's own code has this layer, which it never calls
_PROTOTYPES = "fc_landmarks.weight"
_CLASSIFIER = "fc_class_landmarks.weight"


def has_head(tensors: Tensors) -> bool:
    return _PROTOTYPES in tensors or _CLASSIFIER in tensors


def from_torch(tensors: Tensors, settings: Settings | None = None) -> PartModel:
    settings = settings or Settings()
    is_original = any(key.startswith(_UNUSED_NORM) for key in tensors)
    spec, tensors = recognise(
        {key: x for key, x in tensors.items() if not key.startswith(_UNUSED_NORM)}, settings
    )
    if "joined" in spec.outputs:  # the authors join the last two stages of a convolutional backbone
        spec = spec.replace(output="joined_at_corners" if is_original else "joined", image_size=_RESNET_SIZE)
        log.info("This checkpoint has no image size: it is %d, or `convert --image-size`.", _RESNET_SIZE)
    if "modulation" in tensors:
        modulation = "scale"
    else:
        modulation = "layer_norm" if any(key.startswith("modulation.") for key in tensors) else "none"
    head = PartHead(
        num_parts=side_of(tensors, _PROTOTYPES, 0) - 1,
        num_classes=side_of(tensors, _CLASSIFIER, 0),
        modulation=modulation,
        gumbel=settings.stored.get("gumbel_softmax", modulation != "scale"),  # PDiscoNet has a plain softmax
        hard_maps=settings.stored.get("gumbel_softmax_hard", False),
        temperature=settings.stored.get("gumbel_softmax_temperature", 1.0),
    )
    params = key_table.from_torch(_key_table(spec, head), tensors)
    method = "pdisconet" if modulation == "scale" else "pdiscoformer"
    normalisation = UNNORMALISED if is_original else Normalisation(spec.mean, spec.std)
    return PartModel(Network(spec.module(Compute()), head, normalisation), params, method=method)


def to_torch(model: PartModel) -> Tensors:
    spec = model.network.spec
    assert isinstance(model.network.head, PartHead)
    if spec.output not in (("joined", "joined_at_corners") if "joined" in spec.outputs else ("final",)):
        raise UserError("The authors' code has no model that reads this output of the backbone.")
    if getattr(spec, "rotary", False):
        raise UserError("The authors' code has no DINOv3. `--to backbone` writes the backbone for timm.")
    if not model.network.head.num_classes:
        raise UserError("The authors' model needs a classifier, and this one was trained with no labels.")
    tensors = key_table.to_torch(_key_table(spec, model.network.head), model.params)
    if spec.output == "joined_at_corners":
        starts = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        tensors |= {_UNUSED_NORM + name: np.full(11, start, np.float32) for name, start in starts.items()}
    return tensors


def hub_config(model: PartModel) -> dict[str, Any]:
    """The arguments that the authors' `from_pretrained` builds their model with."""
    head = model.network.head
    assert isinstance(head, PartHead)
    return {
        "num_landmarks": head.num_parts,
        "num_classes": head.num_classes,
        "modulation_type": {"scale": "original"}.get(head.modulation, head.modulation),
        "modulation_orth": head.modulation != "scale",
        "gumbel_softmax": head.gumbel,
        "gumbel_softmax_hard": head.hard_maps,
        "gumbel_softmax_temperature": head.temperature,
    }


def flags(model: PartModel) -> str:
    """The authors' options that a state dict cannot carry."""
    config = hub_config(model)
    words = [
        f"--model_arch {timm_name(model.network.spec)} --num_parts {config['num_landmarks']}",
        f"--image_size {model.network.spec.image_size} --modulation_type {config['modulation_type']}",
        *(f"--{name}" for name in ("gumbel_softmax", "gumbel_softmax_hard") if config[name]),
        f"--gumbel_softmax_temperature {config['gumbel_softmax_temperature']}",
        "--center_crop",  # for evaluate_parts.py, which otherwise keeps each photo's own shape
    ]
    return " ".join(words)


def _key_table(spec: Spec, head: PartHead) -> list[Row]:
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
        *rows_of(spec),
        Row("head/prototypes", _PROTOTYPES, (channels, width, 1, 1), (channels, width)),
        *modulation[head.modulation],
        matrix("head/classifier", _CLASSIFIER, width, head.num_classes),
    ]

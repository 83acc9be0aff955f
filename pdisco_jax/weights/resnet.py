"""ResNets in the layout that torchvision and timm share."""

import collections
import dataclasses
import re

from pdisco_jax.backbones.resnet import ResNetSpec
from pdisco_jax.weights.key_table import Row, side_of, vector
from pdisco_jax.weights.tensors import Tensors

SPEC = ResNetSpec

_NORM = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_IGNORED = re.compile(r"fc\.(weight|bias)|.*\.num_batches_tracked")  # ImageNet's classifier, and counters


def matches(tensors: Tensors) -> bool:
    return "layer1.0.conv1.weight" in tensors


def to_timm_layout(tensors: Tensors) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if not _IGNORED.fullmatch(key)}


def infer_spec(tensors: Tensors) -> ResNetSpec:
    stages = collections.Counter(x[:6] for x in tensors if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", x))
    depths = tuple(stages[layer] for layer in sorted(stages))
    return ResNetSpec(depths, "layer1.0.conv3.weight" in tensors, side_of(tensors, "conv1.weight", 0))


def key_table(spec: ResNetSpec) -> list[Row]:
    def unit(name: str, convolution: str, norm: str, side: int, inputs: int, outputs: int) -> list[Row]:
        shapes = (outputs, inputs, side, side), (side, side, inputs, outputs)
        return [
            Row(f"{name}/convolution/kernel", f"{convolution}.weight", *shapes, axes=(2, 3, 1, 0)),
            *(vector(f"{name}/norm/{ours}", f"{norm}.{theirs}", outputs) for ours, theirs in _NORM.items()),
        ]

    table, width = unit("stem", "conv1", "bn1", 7, 3, spec.stem_width), spec.stem_width
    for stage, depth in enumerate(spec.depths):
        for index in range(depth):
            name, key = f"stage_{stage}_block_{index}", f"layer{stage + 1}.{index}"
            if width != (outputs := spec.stage_width(stage)):
                keys = f"{key}.downsample.0", f"{key}.downsample.1"
                table += unit(f"{name}/shortcut", *keys, 1, width, outputs)
            for n, (side, outputs) in enumerate(spec.units(stage)):
                keys = f"{key}.conv{n + 1}", f"{key}.bn{n + 1}"
                table += unit(f"{name}/unit_{n}", *keys, side, width, outputs)
                width = outputs
    return [dataclasses.replace(row, name=f"backbone/{row.name}") for row in table]

"""ResNets in the layout that torchvision and timm share."""

import collections
import re

from pdisco_jax.backbones.resnet import ResNetSpec
from pdisco_jax.weights.key_table import Row, in_backbone, kernel, side_of, vector
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import Tensors

SPEC = ResNetSpec

_NORM = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
ANCHOR = r"layer1\.0\.conv1\.weight"


def recognise(tensors: Tensors, _: Settings) -> tuple[ResNetSpec, Tensors]:
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".num_batches_tracked")}
    stages = collections.Counter(x[:6] for x in tensors if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", x))
    depths = tuple(stages[layer] for layer in sorted(stages))
    return ResNetSpec(
        depths, "layer1.0.conv3.weight" in tensors, side_of(tensors, "conv1.weight", 0)
    ), tensors


def timm_name(spec: ResNetSpec) -> str:
    return f"resnet{2 + sum(spec.depths) * (3 if spec.bottleneck else 2)}"


def key_table(spec: ResNetSpec) -> list[Row]:
    def unit(name: str, convolution: str, norm: str, side: int, inputs: int, outputs: int) -> list[Row]:
        return [
            kernel(f"{name}/convolution", convolution, side, inputs, outputs),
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
    return in_backbone(table)

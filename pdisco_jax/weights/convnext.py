"""ConvNeXt in timm's layout."""

import collections
import re

from pdisco_jax.backbones.convnext import ConvNeXtSpec
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights.key_table import Row, dense, in_backbone, kernel, norm, side_of, vector
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import Tensors

SPEC = ConvNeXtSpec
ANCHOR = r"stages\.0\.blocks\.0\.conv_dw\.weight"

_WIDEST = 2048  # XXLarge, above it, has another epsilon


def recognise(tensors: Tensors, _: Settings) -> tuple[ConvNeXtSpec, Tensors]:
    found = (re.fullmatch(r"stages\.(\d)\.blocks\.\d+\.conv_dw\.weight", key) for key in tensors)
    depths = collections.Counter(int(x[1]) for x in found if x)
    widths = tuple(side_of(tensors, f"stages.{n}.blocks.0.conv_dw.weight", 0) for n in sorted(depths))
    if widths[-1] > _WIDEST:
        raise UserError("ConvNeXt is known from Atto to XLarge, and this one is wider.")
    # The smallest models keep their MLPs as 1 x 1 convolutions.
    tensors = {key: x.reshape(x.shape[:2]) if ".mlp.fc" in key else x for key, x in tensors.items()}
    return ConvNeXtSpec(tuple(depths[n] for n in sorted(depths)), widths), tensors


def timm_name(spec: ConvNeXtSpec) -> str:
    sizes = {40: "atto", 48: "femto", 64: "pico", 80: "nano", 128: "base", 192: "large", 256: "xlarge"}
    return f"convnext_{sizes.get(spec.widths[0], 'small' if max(spec.depths) > 9 else 'tiny')}"


def key_table(spec: ConvNeXtSpec) -> list[Row]:
    def convolution(name: str, key: str, side: int, inputs: int, outputs: int) -> list[Row]:
        return [kernel(name, key, side, inputs, outputs), vector(f"{name}/bias", f"{key}.bias", outputs)]

    table = convolution("stem", "stem.0", 4, 3, spec.widths[0]) + norm("stem_norm", "stem.1", spec.widths[0])
    for stage, (depth, width) in enumerate(zip(spec.depths, spec.widths, strict=False)):
        if stage:
            before, key = spec.widths[stage - 1], f"stages.{stage}.downsample"
            table += norm(f"stage_{stage}_norm", f"{key}.0", before)
            table += convolution(f"stage_{stage}_downsampling", f"{key}.1", 2, before, width)
        for index in range(depth):
            name, key = f"stage_{stage}_block_{index}", f"stages.{stage}.blocks.{index}"
            table += [
                *convolution(f"{name}/depthwise", f"{key}.conv_dw", 7, 1, width),
                *norm(f"{name}/norm", f"{key}.norm", width),
                *dense(f"{name}/mlp_in", f"{key}.mlp.fc1", width, 4 * width),
                *dense(f"{name}/mlp_out", f"{key}.mlp.fc2", 4 * width, width),
                vector(f"{name}/layer_scale", f"{key}.gamma", width),
            ]
    return in_backbone(table)

"""Tells the ViT families apart, and holds their one key table."""

import math
import re

import numpy as np

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights.key_table import Row, dense, in_backbone, norm, side_of, vector
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import Tensors
from pdisco_jax.weights.vit_layouts import to_common_layout

SPEC = ViTSpec
ANCHOR = r"(embeddings\.)?cls_token"

_PLAIN = re.compile(r"vit|(vit|deit)_(tiny|small|base|large)_patch(8|16|32)_\d+(_in21k)?")
_KNOWN = "The known ViTs are DINOv2, DINOv3, and DINO and other plain ones"
_7B_WIDTH = 4096


def recognise(given: Tensors, settings: Settings) -> tuple[ViTSpec, Tensors]:
    """Shapes give neither the heads nor the activation, so a family's marks or its config must."""
    tensors, name = to_common_layout(given), settings.architecture
    (width, mlp_width), patch = (
        [side_of(tensors, "blocks.0.mlp.fc2.weight", axis) for axis in (0, 1)],
        side_of(tensors, "patch_embed.proj.weight", 2),
    )
    registers = side_of(tensors, "reg_token", 1) if "reg_token" in tensors else 0
    is_scaled, is_rotary = "blocks.0.ls1.gamma" in tensors, "pos_embed" not in tensors
    was_masked = any(key.endswith("mask_token") for key in given)  # as DINOv2 and DINOv3 are in pre-training
    if is_rotary:
        is_known = is_scaled and ("dinov3" in name if name else was_masked or (patch, registers) == (16, 4))
    elif is_scaled:
        is_known = "dinov2" in name if name else was_masked or patch == 14
    elif not name or (_PLAIN.fullmatch(name) and "mean" not in settings.pretraining):
        raise UserError(
            f"{_KNOWN}. If this is a plain one, put timm's or transformers' config beside it, or a "
            "config.json like "
            '{"architecture": "vit_small_patch16_224", '
            '"pretrained_cfg": {"mean": [R, G, B], "std": [R, G, B]}}.'
        )
    else:
        is_known = bool(_PLAIN.fullmatch(name))
    swiglu = side_of(tensors, "blocks.0.mlp.fc1.weight", 0) == 2 * mlp_width
    if not is_known or settings.activation != ("silu" if swiglu and name == "dinov3_vit" else "gelu"):
        raise UserError(f"{_KNOWN}, with their own activations. This is {name or 'another'}.")
    head_size = 128 if is_rotary and width == _7B_WIDTH else ViTSpec.head_size
    head_size = 4 * len(given.get("rope_embed.periods", ())) or (
        width // settings.heads if settings.heads else head_size
    )
    if width % head_size:
        raise UserError(f"The checkpoint is {width} wide, and this family's heads are {head_size}.")
    spec = ViTSpec(
        width=width,
        depth=len({key.split(".")[1] for key in tensors if key.startswith("blocks.")}),
        mlp_width=mlp_width,
        registers=registers,
        swiglu=swiglu,
        grid=16 if is_rotary else math.isqrt(side_of(tensors, "pos_embed", 1)),
        patch_size=patch,
        head_size=head_size,
        layer_scale=is_scaled,
        rotary=is_rotary,
        norm_epsilon=settings.epsilon or (1e-5 if is_rotary else 1e-6),
        licence="dinov3-license" if is_rotary else "apache-2.0" * is_scaled,
    )
    if is_rotary:  # Its keys' bias is masked, whatever is stored.
        mask = np.repeat(np.array([1, 0, 1], np.float32), width)
        tensors |= {
            key: x * mask for key, x in tensors.items() if key.endswith("qkv.bias") and x.shape == mask.shape
        }
    return spec, tensors


TIMM_SIZES = {
    192: "tiny",
    384: "small",
    768: "base",
    1024: "large",
    1280: "huge",
    1536: "giant",
    _7B_WIDTH: "7b",
}


def timm_name(spec: ViTSpec) -> str:
    size = TIMM_SIZES.get(spec.width, "large")
    if spec.rotary:
        return f"vit_{size}{'_plus' * (spec.swiglu and size != '7b')}_patch{spec.patch_size}_dinov3_qkvb"
    ending = "reg4_" * bool(spec.registers) + "dinov2.lvd142m" if spec.layer_scale else "224"
    return f"vit_{size}_patch{spec.patch_size}_{ending}"


def key_table(spec: ViTSpec) -> list[Row]:
    width, patch = spec.width, spec.patch_size
    patch_shapes = (width, 3, patch, patch), (3 * patch**2, width)

    def tokens(name: str, key: str, rows: int) -> Row:
        return Row(name, key, (1, rows, width), (rows, width))

    table = [
        tokens("class_token", "cls_token", 1),
        *([] if spec.rotary else [tokens("positions", "pos_embed", spec.grid**2 + (not spec.registers))]),
        *([tokens("registers", "reg_token", spec.registers)] if spec.registers else []),
        Row("patches/kernel", "patch_embed.proj.weight", *patch_shapes, axes=(2, 3, 1, 0)),
        vector("patches/bias", "patch_embed.proj.bias", width),
        *norm("norm", "norm", width),
    ]
    for index in range(spec.depth):
        name, key = f"block_{index}", f"blocks.{index}"
        table += [
            *norm(f"{name}/attention_norm", f"{key}.norm1", width),
            *dense(f"{name}/qkv", f"{key}.attn.qkv", width, 3 * width),
            *dense(f"{name}/projection", f"{key}.attn.proj", width, width),
            *norm(f"{name}/mlp_norm", f"{key}.norm2", width),
            *dense(f"{name}/mlp_in", f"{key}.mlp.fc1", width, spec.mlp_width * (2 if spec.swiglu else 1)),
            *dense(f"{name}/mlp_out", f"{key}.mlp.fc2", spec.mlp_width, width),
        ]
        if spec.layer_scale:
            table += [
                vector(f"{name}/{x}_gain", f"{key}.ls{n}.gamma", width)
                for n, x in ((1, "attention"), (2, "mlp"))
            ]
    return in_backbone(table)

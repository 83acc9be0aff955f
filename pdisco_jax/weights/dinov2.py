"""DINOv2 in PyTorch's three layouts. The other two are first renamed to timm's, which the authors use."""

import dataclasses
import math
import re

import numpy as np

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights.key_table import Row, matrix, side_of, vector
from pdisco_jax.weights.tensors import Tensors

SPEC = ViTSpec

_TO_TIMM = {
    # transformers
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
    # transformers and facebookresearch
    r"^register_tokens$": "reg_token",
    r"\.mlp\.(weights_in|w12)\.": ".mlp.fc1.",
    r"\.mlp\.(weights_out|w3)\.": ".mlp.fc2.",
}
_IGNORED = ("mask_token",)  # used only in DINOv2's own pre-training


def matches(tensors: Tensors) -> bool:
    return any(key.endswith("cls_token") for key in tensors)


def to_timm_layout(tensors: Tensors) -> Tensors:
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _TO_TIMM.items():
            key = re.sub(pattern, replacement, key)
        if key not in _IGNORED:
            renamed[key] = tensor

    for query in [key for key in renamed if ".attn.query." in key]:
        keys = [query.replace("query", name) for name in ("query", "key", "value")]
        if all(key in renamed for key in keys):
            renamed[query.replace("query", "qkv")] = np.concatenate([renamed.pop(key) for key in keys])

    # With registers, timm adds the class token's position into the token.
    rows = side_of(renamed, "pos_embed", 1)
    if {"reg_token", "cls_token"} <= renamed.keys() and math.isqrt(rows) ** 2 == rows - 1:
        position, renamed["pos_embed"] = np.split(renamed["pos_embed"], [1], axis=1)
        renamed["cls_token"] = renamed["cls_token"] + position
    return renamed


def to_original_layout(tensors: Tensors) -> Tensors:
    """facebookresearch's, from timm's with registers and a plain MLP."""
    kept = {"register_tokens" if key == "reg_token" else key: tensor for key, tensor in tensors.items()}
    zeros = np.zeros_like(kept["cls_token"])
    return kept | {"pos_embed": np.concatenate([zeros, kept["pos_embed"]], axis=1), "mask_token": zeros[0]}


def infer_spec(tensors: Tensors) -> ViTSpec:
    width, mlp_width = (side_of(tensors, "blocks.0.mlp.fc2.weight", axis) for axis in (0, 1))
    if width % ViTSpec.head_size:
        raise UserError(f"The checkpoint is {width} wide, and DINOv2's heads are {ViTSpec.head_size}.")
    return ViTSpec(
        width=width,
        depth=len({key.split(".")[1] for key in tensors if key.startswith("blocks.")}),
        mlp_width=mlp_width,
        registers=side_of(tensors, "reg_token", 1) if "reg_token" in tensors else 0,
        swiglu=side_of(tensors, "blocks.0.mlp.fc1.weight", 0) == 2 * mlp_width,
        grid=math.isqrt(side_of(tensors, "pos_embed", 1)),
    )


def key_table(spec: ViTSpec) -> list[Row]:
    width, patch = spec.width, spec.patch_size
    patch_shapes = (width, 3, patch, patch), (3 * patch**2, width)

    def tokens(name: str, key: str, rows: int) -> Row:
        return Row(name, key, (1, rows, width), (rows, width))

    def norm(name: str, key: str) -> list[Row]:
        return [vector(f"{name}/scale", f"{key}.weight", width), vector(f"{name}/bias", f"{key}.bias", width)]

    def dense(name: str, key: str, inputs: int, outputs: int) -> list[Row]:
        return [
            matrix(f"{name}/kernel", f"{key}.weight", inputs, outputs),
            vector(f"{name}/bias", f"{key}.bias", outputs),
        ]

    table = [
        tokens("class_token", "cls_token", 1),
        tokens("positions", "pos_embed", spec.grid**2 + (0 if spec.registers else 1)),
        *([tokens("registers", "reg_token", spec.registers)] if spec.registers else []),
        Row("patches/kernel", "patch_embed.proj.weight", *patch_shapes, axes=(2, 3, 1, 0)),
        vector("patches/bias", "patch_embed.proj.bias", width),
        *norm("norm", "norm"),
    ]
    for index in range(spec.depth):
        name, key = f"block_{index}", f"blocks.{index}"
        table += [
            *norm(f"{name}/attention_norm", f"{key}.norm1"),
            *dense(f"{name}/qkv", f"{key}.attn.qkv", width, 3 * width),
            *dense(f"{name}/projection", f"{key}.attn.proj", width, width),
            vector(f"{name}/attention_gain", f"{key}.ls1.gamma", width),
            *norm(f"{name}/mlp_norm", f"{key}.norm2"),
            *dense(f"{name}/mlp_in", f"{key}.mlp.fc1", width, spec.mlp_width * (2 if spec.swiglu else 1)),
            *dense(f"{name}/mlp_out", f"{key}.mlp.fc2", spec.mlp_width, width),
            vector(f"{name}/mlp_gain", f"{key}.ls2.gamma", width),
        ]
    return [dataclasses.replace(row, name=f"backbone/{row.name}") for row in table]

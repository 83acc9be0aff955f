"""The ViT layouts of timm, transformers and Meta. All are renamed to the one that timm has for DINOv2."""

import math
import re

import numpy as np

from pdisco_jax.weights.tensors import Tensors

_RENAMED = {
    # transformers
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings(\.projection)?": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.([qkv])\w+\.": r".attn.\1.",
    r"\.attention\.([qkv])_proj\.": r".attn.\1.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
    # Meta's, whose training cuts the blocks into chunks, and timm's DINOv3
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",
    r"^(register|storage)_tokens$": "reg_token",
    r"\.gamma_(\d)$": r".ls\1.gamma",
    r"\.attn\.([qv])_bias$": r".attn.\1.bias",
    # SwiGLU
    r"\.mlp\.(weights_in|w12)\.": ".mlp.fc1.",
    r"\.mlp\.(gate_proj|w1|fc1_g)\.": ".mlp.gate.",
    r"\.mlp\.(up_proj|w2|fc1_x)\.": ".mlp.value.",
    r"\.mlp\.(weights_out|w3|down_proj)\.": ".mlp.fc2.",
}
# Used only in pre-training, or computed again.
_IGNORED = re.compile(r"mask_token|rope_embed\.periods|(local_)?cls_norm\..*|.*\.attn\.qkv\.bias_mask")


def to_common_layout(tensors: Tensors) -> Tensors:
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _RENAMED.items():
            key = re.sub(pattern, replacement, key)
        if not _IGNORED.fullmatch(key) and (tensor.size or key != "reg_token"):
            renamed[key] = tensor
    for block in {found[0] for key in renamed if (found := re.match(r"blocks\.\d+\.", key))}:
        for kind in ("weight", "bias"):
            _join(renamed, f"{block}mlp.fc1.{kind}", [f"{block}mlp.{x}.{kind}" for x in ("gate", "value")])
        _join(renamed, f"{block}attn.qkv.weight", [f"{block}attn.{x}.weight" for x in "qkv"])
        biases = [f"{block}attn.{x}.bias" for x in "qkv"]
        if "pos_embed" not in renamed and f"{block}attn.qkv.bias" not in renamed:  # DINOv3 leaves some out
            zeros = np.zeros(renamed["cls_token"].shape[-1], np.float32)
            renamed = dict.fromkeys(biases, zeros) | renamed
        _join(renamed, f"{block}attn.qkv.bias", biases)
    # With registers, timm adds the class token's position into the token.
    rows = renamed["pos_embed"].shape[1:2] if {"reg_token", "pos_embed"} <= renamed.keys() else ()
    if rows and math.isqrt(rows[0]) ** 2 == rows[0] - 1:
        position, renamed["pos_embed"] = np.split(renamed["pos_embed"], [1], axis=1)
        renamed["cls_token"] = renamed["cls_token"] + position
    return renamed


def to_meta_dinov2(tensors: Tensors) -> Tensors:
    """From the common layout, with registers and a plain MLP."""
    kept = {"register_tokens" if key == "reg_token" else key: tensor for key, tensor in tensors.items()}
    zeros = np.zeros_like(kept["cls_token"])
    return kept | {"pos_embed": np.concatenate([zeros, kept["pos_embed"]], axis=1), "mask_token": zeros[0]}


def to_timm_dinov3(tensors: Tensors, swiglu: bool) -> Tensors:
    """From the common layout, as timm's models named `qkvb` have it."""
    written: Tensors = {}
    for key, tensor in tensors.items():
        if key.endswith("qkv.bias"):
            query, _, value = np.split(tensor, 3)
            written |= {key.replace("qkv.", "q_"): query, key.replace("qkv.", "v_"): value}
        elif swiglu and ".fc1." in key:
            written |= {
                key.replace("fc1", f"fc1_{x}"): y for x, y in zip("gx", np.split(tensor, 2), strict=True)
            }
        else:
            written[re.sub(r"ls(\d)\.gamma", r"gamma_\1", key)] = tensor
    return written


def _join(tensors: Tensors, whole: str, pieces: list[str]) -> None:
    if all(piece in tensors for piece in pieces) and len({tensors[piece].shape for piece in pieces}) == 1:
        tensors[whole] = np.concatenate([tensors.pop(piece) for piece in pieces])

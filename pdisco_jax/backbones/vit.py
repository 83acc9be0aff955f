"""The DINOv2 vision transformer."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from pdisco_jax.backbones.attention import HEAD_SIZE, KERNELS, precision_for
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.config import PATCH_SIZE

Tokens = Float[Array, "batch tokens width"]

LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-6)


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    width: int
    depth: int
    mlp_width: int
    registers: int = 4
    swiglu: bool = False
    grid: int = 37

    @property
    def heads(self) -> int:
        return self.width // HEAD_SIZE

    @property
    def tokens(self) -> int:
        return 1 + self.registers + self.grid**2

    @property
    def image_size(self) -> int:
        return self.grid * PATCH_SIZE


SIZES = {
    "small": ViTSpec(width=384, depth=12, mlp_width=1536),
    "base": ViTSpec(width=768, depth=12, mlp_width=3072),
    "large": ViTSpec(width=1024, depth=24, mlp_width=4096),
    "giant": ViTSpec(width=1536, depth=40, mlp_width=4096, swiglu=True),
}


def _dense(features: int, name: str, compute: Compute) -> nn.Dense:
    dtype = jnp.dtype(compute.precision)
    return nn.Dense(features, dtype=dtype, precision=precision_for(dtype), name=name)


@jax.checkpoint  # Keeps the input alone for the backward pass.
def _gelu(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def _swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return nn.silu(gate) * value


class Block(nn.Module):
    """Products run in the chosen precision. The residual stream and the norms stay in float32."""

    spec: ViTSpec
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        spec, dense = self.spec, functools.partial(_dense, compute=self.compute)

        qkv = dense(3 * spec.width, "qkv")(LayerNorm(name="attention_norm")(x))
        query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], 3, spec.heads, HEAD_SIZE), axis=2)
        if self.is_mutable_collection("intermediates"):
            scores = jnp.einsum("bhd,bnhd->bhn", query[:, 0], key, preferred_element_type=jnp.float32)
            self.sow(
                "intermediates", "class_attention", jax.nn.softmax(scores * HEAD_SIZE**-0.5).mean(axis=1)
            )
        attended = KERNELS[self.compute.attention](query, key, value).reshape(x.shape)
        update = dense(spec.width, "projection")(attended)
        x += self.param("attention_gain", nn.initializers.ones, (spec.width,)) * update

        x = checkpoint_name(x, "kept")
        hidden = dense(spec.mlp_width * (2 if spec.swiglu else 1), "mlp_in")(LayerNorm(name="mlp_norm")(x))
        hidden = checkpoint_name(hidden, "kept")
        update = dense(spec.width, "mlp_out")(_swiglu(hidden) if spec.swiglu else _gelu(hidden))
        return x + self.param("mlp_gain", nn.initializers.ones, (spec.width,)) * update


def _block_type(compute: Compute) -> type[Block]:
    if compute.remat:
        return nn.remat(Block)
    if compute.in_pieces:
        return nn.remat(Block, policy=jax.checkpoint_policies.save_only_these_names("kept"))
    return Block


class ViT(nn.Module):
    spec: ViTSpec
    compute: Compute = dataclasses.field(default_factory=Compute)

    @nn.compact
    def __call__(self, images: Float[Array, "batch size size 3"]) -> Float[Array, "batch grid grid width"]:
        spec, batch = self.spec, images.shape[0]

        def learned(name: str, rows: int) -> Array:
            return self.param(name, nn.initializers.normal(0.02), (rows, spec.width))

        patches = images.reshape(batch, spec.grid, PATCH_SIZE, spec.grid, PATCH_SIZE, 3).swapaxes(2, 3)
        # Rounding here costs more accuracy than in all the blocks, and this is 0.4% of the arithmetic.
        precision = "highest" if self.compute.precision == "float32" else "high"
        x = nn.Dense(spec.width, precision=precision, name="patches")(
            patches.reshape(batch, spec.grid**2, 3 * PATCH_SIZE**2)
        )
        prefix = learned("class_token", 1)
        # As in timm, the class token has a row of the position table only in a model without registers.
        if spec.registers:
            positions = learned("positions", spec.grid**2)
            prefix = jnp.concatenate([prefix, learned("registers", spec.registers)])
        else:
            class_position, positions = jnp.split(learned("positions", 1 + spec.grid**2), [1])
            prefix += class_position
        x = jnp.concatenate([jnp.broadcast_to(prefix, (batch, *prefix.shape)), x + positions], axis=1)

        block = _block_type(self.compute)
        for index in range(spec.depth):
            x = block(spec, self.compute, name=f"block_{index}")(x)
        norm = LayerNorm(name="norm")
        self.sow("intermediates", "summary", norm(x[:, 0]))
        return norm(x[:, len(prefix) :]).reshape(batch, spec.grid, spec.grid, spec.width)

    @nn.nowrap
    def features(self, params: Any, images: Array) -> dict[str, Array]:
        """The tokens, with two signs of where the object is: the class token's attention and its cosine."""
        tokens, state = self.apply({"params": params}, images, mutable="intermediates")
        sown, cells = state["intermediates"], self.spec.grid**2
        attention = sown[f"block_{self.spec.depth - 1}"]["class_attention"][0][:, -cells:]
        return {
            "tokens": tokens,
            "attention": cells * attention.reshape(tokens.shape[:-1]),  # about 1, which 16 bits hold well
            "likeness": optax.cosine_similarity(tokens, sown["summary"][0][:, None, None]),
        }


def is_trained(name: str, mode: str) -> bool:
    """Whether a backbone mode trains the ViT's parameter of this name."""
    is_token = name in ("class_token", "registers", "positions")
    return mode == "full" or (mode == "tokens" and is_token)

"""The vision transformer, as DINO, DINOv2, DINOv3 and timm's plain models have it."""

import dataclasses
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pdisco_jax.backbones.attention import Heads
from pdisco_jax.backbones.base import Features, Grid, Grids, Module, Params, Spec, grid_for
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.matmul import precision_for
from pdisco_jax.backbones.transformer import Block, LayerNorm, Tokens, apply_block, init_block
from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.errors import UserError

_TOKENS = ("backbone/class_token", "backbone/registers", "backbone/positions")


@dataclasses.dataclass(frozen=True)
class ViTSpec(Spec):
    kind: ClassVar[str] = "vit"
    outputs = ("final", "keys")
    modes = ("tokens", "frozen", "full")
    has_class_token = True
    no_weight_decay = _TOKENS

    width: int
    depth: int  # with the inserted blocks
    mlp_width: int
    registers: int = 4
    swiglu: bool = False
    grid: int = 37
    inserted: int = 0  # blocks that expansion added
    output: str = "final"  # or "keys": those of the last block's attention
    patch_size: int = 14
    head_size: int = 64
    layer_scale: bool = True
    rotary: bool = False  # DINOv3: RoPE in place of a position table, and keys with no bias
    norm_epsilon: float = 1e-6

    @property
    def insertions(self) -> list[int]:
        """Where the inserted blocks are: each follows a run of the original ones."""
        original = self.depth - self.inserted
        return [(run + 1) * original // self.inserted + run for run in range(self.inserted)]

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def tokens(self) -> int:
        return 1 + self.registers + self.grid**2

    @property
    def image_size(self) -> int:
        return self.grid * self.patch_size

    def module(self, compute: Compute) -> "ViT":
        return ViT(self, compute)

    def is_trained(self, name: str, mode: str) -> bool:
        is_inserted = name.startswith(tuple(f"backbone/block_{n}/" for n in self.insertions))
        return is_inserted or mode == "full" or (mode == "tokens" and name in _TOKENS)

    def is_matmul_kernel(self, name: str) -> bool:
        return name.startswith("backbone/block_") and name.endswith("/kernel")

    def needs_float32(self, feature: str) -> bool:
        return self.rotary and feature.endswith("stream")

    def grid_for(self, image_size: int) -> int:
        return grid_for(image_size, self.patch_size)

    def resized(self, params: Params, image_size: int) -> tuple[Self, Params]:
        if (grid := self.grid_for(image_size)) == self.grid or self.rotary:
            return self.replace(grid=grid), params
        return self.resampled(params, self.resampling(self.grid, grid))

    def resampling(self, size_in: int, size_out: int) -> np.ndarray:
        """How each release resizes its position table: antialiased, except by DINOv2 without registers."""
        if self.layer_scale and not self.registers:
            return resampling.bicubic(size_in, size_out)
        return np.asarray(jax.image.resize(np.eye(size_in), (size_out, size_in), "cubic", antialias=True))

    def resampled(self, params: Params, weights: np.ndarray) -> tuple[Self, Params]:
        class_position, table = np.split(params["backbone/positions"], [-(self.grid**2)])
        table = table.reshape(self.grid, self.grid, -1)
        table = np.einsum("ah,bw,hwd->abd", weights, weights, table, optimize=True)
        positions = np.concatenate([class_position, table.reshape(-1, self.width)])
        return self.replace(grid=len(weights)), params | {"backbone/positions": positions}

    def expanded(self, params: Params, count: int) -> tuple[Self, Params]:
        """After each of `count` runs of blocks comes a copy of its last, with its outputs zeroed."""
        if count > self.depth:
            raise UserError(f"model.inserted_blocks is {count}, and there are only {self.depth} blocks.")
        spec = self.replace(depth=self.depth + count, inserted=count)
        moved = {name: x for name, x in params.items() if not name.startswith("backbone/block_")}
        for index in range(spec.depth):
            source = f"backbone/block_{index - sum(place <= index for place in spec.insertions)}/"
            for inner in [name.removeprefix(source) for name in params if name.startswith(source)]:
                x = params[source + inner]
                is_zeroed = index in spec.insertions and inner.startswith(("projection/", "mlp_out/"))
                moved[f"backbone/block_{index}/{inner}"] = np.zeros_like(x) if is_zeroed else x
        return spec, moved


SIZES = {
    "small": ViTSpec(width=384, depth=12, mlp_width=1536),
    "base": ViTSpec(width=768, depth=12, mlp_width=3072),
    "large": ViTSpec(width=1024, depth=24, mlp_width=4096),
    "giant": ViTSpec(width=1536, depth=40, mlp_width=4096, swiglu=True),
}


class ViT(Module):
    @nn.compact
    def __call__(self, x: Float[Array, "batch size size 3"] | Tokens) -> Grids:
        """From images, or from the stream that `features` cut before the first inserted block."""
        spec = self.spec
        insertions = spec.insertions or [spec.depth]
        streams = {0: self._embed(x)} if x.ndim == 4 else {insertions[0]: x}
        for index in range(min(streams), spec.depth):
            block = Block(spec, self.compute, spec.output == "keys" and index == spec.depth - 1, parent=None)
            params = self.variable("params", f"block_{index}", self._new_block, block).value
            streams[index + 1], query_and_key = apply_block(block, params, streams[index])
            self.sow("intermediates", "query_and_key", query_and_key)

        def as_grid(stream: Tokens) -> Grid:
            return stream[:, -(spec.grid**2) :].reshape(-1, spec.grid, spec.grid, spec.width)

        norm, last = LayerNorm(epsilon=spec.norm_epsilon, name="norm"), streams[spec.depth]
        self.sow("intermediates", "stream", streams[insertions[0]])
        normed = norm(as_grid(last))  # Called for keys too, since stored models hold its parameters.
        tokens = as_grid(last) if spec.output == "keys" else normed
        if not spec.inserted:
            return Grids(tokens, tokens, tokens)
        return Grids(tokens, norm(as_grid(streams[insertions[-1]])), as_grid(streams[insertions[0]]))

    def _new_block(self, block: Block) -> Any:
        return init_block(block, self.make_rng("params"))

    def _embed(self, images: Array) -> Tokens:
        spec, patch, batch = self.spec, self.spec.patch_size, images.shape[0]

        def learned(name: str, rows: int) -> Array:
            return self.param(name, nn.initializers.normal(0.02), (rows, spec.width))

        patches = images.reshape(batch, spec.grid, patch, spec.grid, patch, 3).swapaxes(2, 3)
        # Rounding here costs more accuracy than in all the blocks, and this is 0.4% of the arithmetic.
        precision = "highest" if self.compute.precision == "float32" else "high"
        rows = patches.reshape(batch, spec.grid**2, 3 * patch**2)
        x = nn.Dense(spec.width, precision=precision, name="patches")(rows)
        prefix = learned("class_token", 1)
        if spec.registers:
            prefix = jnp.concatenate([prefix, learned("registers", spec.registers)])
        # As in timm, the class token has a row of the position table only in a model without registers.
        if spec.registers and not spec.rotary:
            x += learned("positions", spec.grid**2)
        elif not spec.rotary:
            class_position, positions = jnp.split(learned("positions", 1 + spec.grid**2), [1])
            prefix, x = prefix + class_position, x + positions
        return jnp.concatenate([jnp.broadcast_to(prefix, (batch, *prefix.shape)), x], axis=1)

    @nn.nowrap
    def features(self, variables: Any, images: Array, rollout: bool = False) -> Features:
        """The tokens or the cut stream, and the class token's attention to each patch."""
        spec, patches = self.spec, self.spec.grid**2
        (tokens, *_), state = self.apply(variables, images, mutable="intermediates")
        sown = state["intermediates"]
        (stream,) = sown["stream"]
        original = [x for n, x in enumerate(sown["query_and_key"]) if n not in spec.insertions]
        query, key = original[-1]
        attention = {"attention": _weights(query[:, :1], key)[:, 0]}
        attention |= {"rollout": _roll_out(original)} if rollout else {}
        return {
            **({"stream": stream} if spec.inserted else {"tokens": tokens}),
            # Scaled to about 1, which 16 bits hold well.
            **{name: patches * x[:, -patches:].reshape(tokens.shape[:-1]) for name, x in attention.items()},
        }


def _weights(query: Heads, key: Heads) -> Float[Array, "batch queries keys"]:
    """Attention, averaged over the heads."""
    precision = precision_for(key.dtype)
    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", query, key, precision=precision, preferred_element_type=jnp.float32
    )
    return jax.nn.softmax(scores * query.shape[-1] ** -0.5).mean(axis=1)


def _roll_out(blocks: list[tuple[Heads, Heads]]) -> Float[Array, "batch tokens"]:
    """The class token's row of the product of every block's (attention + identity) / 2."""
    batch, length = blocks[0][0].shape[:2]
    row = jnp.zeros((batch, length)).at[:, 0].set(1)
    for query, key in reversed(blocks):
        row = (row + jnp.einsum("bq,bqk->bk", row, _weights(query, key), precision="highest")) / 2
    return row

"""The DINOv2 vision transformer."""

import dataclasses
import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from pdisco_jax.backbones.attention import HEAD_SIZE, KERNELS, Heads, precision_for
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.grids import Features, Grid, Grids
from pdisco_jax.config import PATCH_SIZE

Tokens = Float[Array, "batch tokens width"]

# In its two-pass form, a GPU computes a norm in one kernel.
LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False)


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    kind: ClassVar[str] = "vit"

    width: int
    depth: int  # with the inserted blocks
    mlp_width: int
    registers: int = 4
    swiglu: bool = False
    grid: int = 37
    inserted: int = 0  # blocks that expansion added
    output: str = "final"  # or "keys": those of the last block's attention

    @property
    def insertions(self) -> list[int]:
        """Where the inserted blocks are: each follows a run of the original ones."""
        original = self.depth - self.inserted
        return [(run + 1) * original // self.inserted + run for run in range(self.inserted)]

    @property
    def heads(self) -> int:
        return self.width // HEAD_SIZE

    @property
    def tokens(self) -> int:
        return 1 + self.registers + self.grid**2

    @property
    def image_size(self) -> int:
        return self.grid * PATCH_SIZE

    def module(self, compute: Compute) -> "ViT":
        return ViT(self, compute)


SIZES = {
    "small": ViTSpec(width=384, depth=12, mlp_width=1536),
    "base": ViTSpec(width=768, depth=12, mlp_width=3072),
    "large": ViTSpec(width=1024, depth=24, mlp_width=4096),
    "giant": ViTSpec(width=1536, depth=40, mlp_width=4096, swiglu=True),
}


class Dense(nn.Module):
    """With `pieces`, it gives that many outputs from separate products, which saves copying them apart."""

    outputs: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, pieces: int = 1) -> Any:
        dtype = jnp.dtype(self.compute.precision)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.outputs))
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,))

        def product(kernel: Array, bias: Array) -> Array:
            rows, kernel, bias = (value.astype(dtype) for value in (x, kernel, bias))
            return jnp.matmul(rows, kernel, precision=precision_for(dtype)) + bias

        if pieces == 1:
            return product(kernel, bias)
        if self.compute.in_pieces:  # Few rows: copying the kernel apart would cost more.
            return jnp.split(product(kernel, bias), pieces, axis=-1)
        return list(map(product, jnp.split(kernel, pieces, axis=-1), jnp.split(bias, pieces)))


@jax.checkpoint  # Keeps the input alone for the backward pass.
def _exact_gelu(x: Array) -> Array:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


@jax.custom_jvp
def _rounded_gelu(x: Array) -> Array:
    """The tanh form, which cuBLAS computes inside the product before. It is within 5e-4 of the exact one."""
    return jax.nn.gelu(x)


@_rounded_gelu.defjvp
def _rounded_gelu_slope(inputs: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    wide = jax.checkpoint(lambda x: jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype))
    return _rounded_gelu(*inputs), jax.jvp(wide, inputs, changes)[1]


def _activate(x: Array, swiglu: bool) -> Array:
    if swiglu:
        gate, value = jnp.split(x, 2, axis=-1)
        return nn.silu(gate) * value
    return _exact_gelu(x) if x.dtype == jnp.float32 else _rounded_gelu(x)


class Block(nn.Module):
    """Products run in the chosen precision. The residual stream and the norms stay in float32."""

    spec: ViTSpec
    compute: Compute
    gives_keys: bool = False

    @nn.compact
    def __call__(self, stream: Tokens) -> Tokens:
        spec, dense = self.spec, functools.partial(Dense, compute=self.compute)
        x = stream.reshape(-1, spec.width)  # XLA fuses more into a product whose result is not reshaped

        qkv = dense(3 * spec.width, name="qkv")(LayerNorm(name="attention_norm")(x), pieces=3)
        query, key, value = (piece.reshape(*stream.shape[:2], spec.heads, HEAD_SIZE) for piece in qkv)
        self.sow("intermediates", "query_and_key", (query, key))
        attended = KERNELS[self.compute.attention](query, key, value).reshape(x.shape)
        update = dense(spec.width, name="projection")(attended)
        x += self.param("attention_gain", nn.initializers.ones, (spec.width,)) * update

        x = checkpoint_name(x, "kept")
        mlp_in = dense(spec.mlp_width * (2 if spec.swiglu else 1), name="mlp_in")
        hidden = checkpoint_name(mlp_in(LayerNorm(name="mlp_norm")(x)), "kept")
        update = dense(spec.width, name="mlp_out")(_activate(hidden, spec.swiglu))
        x += self.param("mlp_gain", nn.initializers.ones, (spec.width,)) * update
        return key.reshape(stream.shape).astype(x.dtype) if self.gives_keys else x.reshape(stream.shape)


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
    def __call__(self, x: Float[Array, "batch size size 3"] | Tokens) -> Grids:
        """From images, or from the stream that `features` cut before the first inserted block."""
        spec, block = self.spec, _block_type(self.compute)
        insertions = spec.insertions or [spec.depth]
        streams = {0: self._embed(x)} if x.ndim == 4 else {insertions[0]: x}
        for index in range(min(streams), spec.depth):
            gives_keys = spec.output == "keys" and index == spec.depth - 1
            streams[index + 1] = block(spec, self.compute, gives_keys, name=f"block_{index}")(streams[index])

        def as_grid(stream: Tokens) -> Grid:
            return stream[:, -(spec.grid**2) :].reshape(-1, spec.grid, spec.grid, spec.width)

        norm, last = LayerNorm(name="norm"), streams[spec.depth]
        self.sow("intermediates", "stream_and_summary", (streams[insertions[0]], norm(last[:, 0])))
        tokens = as_grid(last) if spec.output == "keys" else norm(as_grid(last))
        if not spec.inserted:
            return Grids(tokens, tokens, tokens)
        return Grids(tokens, norm(as_grid(streams[insertions[-1]])), as_grid(streams[insertions[0]]))

    def _embed(self, images: Array) -> Tokens:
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
        return jnp.concatenate([jnp.broadcast_to(prefix, (batch, *prefix.shape)), x + positions], axis=1)

    @nn.nowrap
    def features(self, variables: Any, images: Array, rollout: bool = False) -> Features:
        """The tokens or the cut stream, with signs of where the object is, as the class token sees it."""
        spec, cells = self.spec, self.spec.grid**2
        (tokens, *_), state = self.apply(variables, images, mutable="intermediates")
        sown = state["intermediates"]
        ((stream, summary),) = sown["stream_and_summary"]
        original = [
            sown[f"block_{n}"]["query_and_key"][0] for n in range(spec.depth) if n not in spec.insertions
        ]
        query, key = original[-1]
        signs = {"attention": _weights(query[:, :1], key)[:, 0]} | (
            {"rollout": _roll_out(original)} if rollout else {}
        )
        return {
            **({"stream": stream} if spec.inserted else {"tokens": tokens}),
            "likeness": optax.cosine_similarity(tokens, summary[:, None, None]),
            # Scaled to about 1, which 16 bits hold well.
            **{name: cells * x[:, -cells:].reshape(tokens.shape[:-1]) for name, x in signs.items()},
        }


def _weights(query: Heads, key: Heads) -> Float[Array, "batch queries keys"]:
    """Attention, averaged over the heads."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    return jax.nn.softmax(scores * HEAD_SIZE**-0.5).mean(axis=1)


def _roll_out(blocks: list[tuple[Heads, Heads]]) -> Float[Array, "batch tokens"]:
    """The class token's row of the product of every block's (attention + identity) / 2."""
    batch, length = blocks[0][0].shape[:2]
    row = jnp.zeros((batch, length)).at[:, 0].set(1)
    for query, key in reversed(blocks):
        row = (row + jnp.einsum("bq,bqk->bk", row, _weights(query, key))) / 2
    return row

"""The transformer block."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pdisco_jax.backbones import on_cpu
from pdisco_jax.backbones.attention import KERNELS, Heads, attention_by
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.matmul import float8_matmul, precision_for

Tokens = Float[Array, "batch tokens width"]

# In its two-pass form, a GPU computes a norm in one kernel.
LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False)


class Dense(nn.Module):
    """With `splits`, it gives that many outputs from separate matmuls, which saves copying them apart."""

    outputs: int
    compute: Compute
    has_key_bias: bool = True  # in the middle third of its outputs

    @nn.compact
    def __call__(self, x: Array, splits: int = 1) -> Any:
        dtype = jnp.dtype(self.compute.precision)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.outputs))
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,))
        if not self.has_key_bias:
            bias *= np.repeat([1, 0, 1], self.outputs // 3)

        def matmul(kernel: Array, bias: Array) -> Array:
            if self.compute.float8:
                y = float8_matmul(x.astype(dtype), kernel.astype(dtype))
                return y + bias.astype(jnp.float32 if self.compute.chunked else dtype)
            if self.compute.chunked:
                rows = on_cpu.matmul(x.reshape(-1, x.shape[-1]), kernel.astype(dtype))
                return rows.reshape(*x.shape[:-1], -1) + bias
            y = jnp.matmul(x.astype(dtype), kernel.astype(dtype), precision=precision_for(dtype))
            return y + bias.astype(dtype)

        if splits == 1:
            return matmul(kernel, bias)
        if self.compute.chunked:  # Few rows: copying the kernel apart would cost more.
            return jnp.split(matmul(kernel, bias), splits, axis=-1)
        return list(map(matmul, jnp.split(kernel, splits, axis=-1), jnp.split(bias, splits)))


@jax.checkpoint  # Keeps the input alone for the backward pass.
def _exact_gelu(x: Array) -> Array:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


@jax.custom_jvp
def _rounded_gelu(x: Array) -> Array:
    """The tanh form, which cuBLAS computes inside the matmul before. It is within 5e-4 of the exact one."""
    return jax.nn.gelu(x)


@_rounded_gelu.defjvp
def _rounded_gelu_slope(inputs: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    wide = jax.checkpoint(lambda x: jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype))
    return _rounded_gelu(*inputs), jax.jvp(wide, inputs, changes)[1]


def gelu(x: Array) -> Array:
    return _exact_gelu(x) if x.dtype == jnp.float32 else _rounded_gelu(x)


def _swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return nn.silu(gate) * value


def rotated(heads: Heads, grid: int) -> Heads:
    """DINOv3's rotary positions (RoPE). The class token and the registers turn by no angle."""
    _, tokens, _, size = heads.shape
    periods = 100 ** (4 * np.arange(size // 4) / size)
    places = 2 * (np.indices((grid, grid)).reshape(2, -1).T + 0.5) / grid - 1
    angles = (2 * np.pi * places[..., None] / periods).reshape(grid**2, 1, -1)
    angles = np.pad(angles, ((tokens - grid**2, 0), (0, 0), (0, 0)))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(heads.dtype)


class Block(nn.Module):
    """Matmuls run in the chosen precision. The residual stream and the norms stay in float32."""

    spec: Any
    compute: Compute
    gives_keys: bool = False

    @nn.compact
    def __call__(self, stream: Tokens) -> tuple[Tokens, tuple[Heads, Heads]]:
        """The new stream, and the attention's query and key."""
        spec, dense = self.spec, functools.partial(Dense, compute=self.compute)
        norm = functools.partial(LayerNorm, epsilon=spec.norm_epsilon)
        kept = functools.partial(on_cpu.kept, compute=self.compute)

        def layer_scale(name: str) -> Array:
            return (
                self.param(name, nn.initializers.ones, (spec.width,)) if spec.layer_scale else jnp.float32(1)
            )

        x = stream.reshape(-1, spec.width)  # XLA fuses more into a matmul whose result is not reshaped

        x = on_cpu.stores_cotangent(x) if self.compute.chunked else x
        normed = norm(name="attention_norm")(kept(x))
        qkv = dense(3 * spec.width, has_key_bias=not spec.rotary, name="qkv")(normed, splits=3)
        if self.compute.precision != "float32":  # In float32 they are computed again, to save memory.
            qkv = map(kept, qkv)
        query, key, value = (piece.reshape(*stream.shape[:2], spec.heads, spec.head_size) for piece in qkv)
        plain_key = key
        if spec.rotary:
            query, key = rotated(query, spec.grid), rotated(key, spec.grid)
        operands = (y.astype(self.compute.precision) for y in (query, key, value))
        attended = self._attend(*operands).reshape(x.shape)
        update = dense(spec.width, name="projection")(attended)
        x += layer_scale("attention_gain") * update

        mlp_in = dense(spec.mlp_width * (2 if spec.swiglu else 1), name="mlp_in")
        hidden = kept(mlp_in(norm(name="mlp_norm")(kept(x))))
        update = dense(spec.width, name="mlp_out")((_swiglu if spec.swiglu else gelu)(hidden))
        x += layer_scale("mlp_gain") * update
        return (plain_key.astype(x.dtype) if self.gives_keys else x).reshape(stream.shape), (query, key)

    def _attend(self, *operands: Heads) -> Heads:
        if self.compute.chunked and self.compute.attention == "xla":
            return attention_by(on_cpu.matmul, *operands)
        return KERNELS[self.compute.attention](*operands)


# Blocks are alike, so these trace and lower one for all. That saves a second at each start.


@functools.partial(jax.jit, static_argnums=0)
def init_block(block: Block, key: Array) -> Any:
    return block.init(key, jnp.zeros((1, block.spec.tokens, block.spec.width)))["params"]


@functools.partial(jax.jit, static_argnums=0)
def apply_block(block: Block, params: Any, stream: Tokens) -> Any:
    apply = block.apply
    if block.compute.remat or block.compute.chunked:
        names = () if block.compute.remat else (on_cpu.KEPT,)
        apply = jax.checkpoint(apply, policy=jax.checkpoint_policies.save_only_these_names(*names))
    return apply({"params": params}, stream)

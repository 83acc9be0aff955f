"""Unmasked self-attention: one kernel for each platform, all with the same signature."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pdisco_jax.backbones.matmul import wide_matmul

Heads = Float[Array, "batch tokens heads head_size"]
Kernel = Callable[[Heads, Heads, Heads], Heads]


# The weights grow with the square of the length, so the backward pass recomputes them.
@functools.partial(jax.checkpoint, static_argnums=0)
def attention_by(matmul: Callable[[Array, Array], Array], query: Heads, key: Heads, value: Heads) -> Heads:
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    return matmul(jax.nn.softmax(matmul(query, key.mT)), value).astype(value.dtype).swapaxes(1, 2)


xla_attention = functools.partial(attention_by, wide_matmul)


@jax.custom_vjp
def cudnn_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def _cudnn_at_even_length(query: Heads, key: Heads, value: Heads) -> Heads:
    """JAX refuses an odd length in cuDNN's backward pass, so one masked token is added there alone."""
    batch, length = query.shape[:2]
    if length % 2 == 0:
        return cudnn_attention.fun(query, key, value)
    query, key, value = (_pad_tokens(x, length + 1) for x in (query, key, value))
    lengths = jnp.full(batch, length, jnp.int32)
    masks: Any = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **masks)[:, :length]


cudnn_attention.defvjp(functools.partial(jax.vjp, _cudnn_at_even_length), lambda pull_back, x: pull_back(x))


def pallas_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    batch, length, heads, head_size = query.shape
    # Tiles are multiples of 128 up to 512: 261 tokens take one of 384, and 1,374 take three of 512.
    tiles = math.ceil(length / 512)
    tile = 128 * math.ceil(length / tiles / 128)
    padded = tiles * tile
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.FullMask((padded, padded))] * (batch * heads)),
        block_sizes=splash.BlockSizes(
            block_q=tile,
            block_kv=tile,
            block_q_dkv=tile,
            block_kv_dkv=tile,
            block_q_dq=tile,
            block_kv_dq=tile,
        ),
    )
    is_real = jnp.asarray(np.arange(padded) < length, jnp.int32)
    # The kernel has no batch axis, so every image's heads are laid side by side.
    scaled = query * head_size**-0.5, key, value
    inputs = (_pad_tokens(x, padded).swapaxes(1, 2).reshape(-1, padded, head_size) for x in scaled)
    mixed = kernel(*inputs, segment_ids=splash.SegmentIds(is_real, is_real))
    return mixed.reshape(batch, heads, padded, head_size).swapaxes(1, 2)[:, :length]


def _pad_tokens(x: Heads, length: int) -> Heads:
    return jnp.pad(x, ((0, 0), (0, length - x.shape[1]), (0, 0), (0, 0)))


KERNELS: dict[str, Kernel] = {"xla": xla_attention, "cudnn": cudnn_attention, "pallas": pallas_attention}

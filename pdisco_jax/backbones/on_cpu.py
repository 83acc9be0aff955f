"""The forms in which XLA runs a transformer fast on a CPU, above all its backward pass in bfloat16."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.matmul import wide_matmul

KEPT = "kept"  # names what a block's backward pass reads, and does not compute again


def matmul(left: Array, right: Array) -> Array:
    """`wide_matmul`, with bfloat16 operands in the backward pass too."""
    return (wide_matmul if right.dtype == jnp.float32 else _both_ways)(left, right)


def _row_major_matmul(left: Array, right: Array) -> Array:
    """XLA's bfloat16 library takes no transposes. One folded in would make the matmul slow, or fail."""

    def pinned(x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    return pinned(wide_matmul(pinned(left.astype(right.dtype)), pinned(right)))


def _pull_back(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """JAX's own rule would widen the other operand to the cotangent's float32."""
    (left, right), cotangent = operands, cotangent.astype(operands[1].dtype)
    if left.size > cotangent.size:  # Transposing is slow, so the smaller one is transposed.
        for_right = _row_major_matmul(cotangent.mT, left.astype(right.dtype)).mT
    else:
        for_right = _row_major_matmul(left.mT, cotangent)
    return _row_major_matmul(cotangent, right.mT).astype(left.dtype), for_right.astype(right.dtype)


_both_ways = jax.custom_vjp(_row_major_matmul)
_both_ways.defvjp(lambda *operands: (_row_major_matmul(*operands), operands), _pull_back)


def kept(x: Array, compute: Compute) -> Array:
    """Fingerprints a value for the backward pass, which gets it in the compute precision."""
    if not compute.chunked:
        return x
    return checkpoint_name(x, KEPT) if compute.precision == "float32" else _kept_rounded(x)


@jax.custom_jvp
def _kept_rounded(x: Array) -> Array:
    return x


@_kept_rounded.defjvp
def _round_and_keep(inputs: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    """As bits, since XLA's loops would widen bfloat16."""
    bits = checkpoint_name(inputs[0].astype(jnp.bfloat16).view(jnp.uint16), KEPT)
    return bits.view(jnp.bfloat16).astype(jnp.float32), changes[0]


@jax.custom_jvp
def stores_cotangent(x: Array) -> Array:
    """Otherwise XLA sums the residual stream's cotangent anew in each block, from all the later ones."""
    return x


@stores_cotangent.defjvp
def _past_fusion(inputs: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    """XLA fuses nothing through a branch that it cannot foresee."""
    return inputs[0], jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, jnp.negative, changes[0])

"""Matmuls of narrow operands."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

_FLOAT8_MAX = 448.0


def precision_for(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Accelerators round float32 matmuls to fewer bits unless they are told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def wide_matmul(left: Array, right: Array) -> Array:
    """Operands take the type of `right`."""
    return jnp.matmul(
        left.astype(right.dtype),
        right,
        precision=precision_for(right.dtype),
        preferred_element_type=jnp.float32,
    )


@jax.custom_jvp
def float8_matmul(rows: Array, kernel: Array) -> Array:
    """Each row and each column has its own scale, so that an outlier harms no other token."""

    def scaled(x: Array, axis: int) -> tuple[Array, Array]:
        scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True).astype(jnp.float32), 1e-12) / _FLOAT8_MAX
        return (x / scale).astype(jnp.float8_e4m3fn), scale

    (left, by_row), (right, by_column) = scaled(rows, -1), scaled(kernel, 0)
    product = jnp.matmul(left, right, preferred_element_type=kernel.dtype)
    return (product * by_row * by_column).astype(kernel.dtype)


@float8_matmul.defjvp
def _straight_through(inputs: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple[Array, Array]:
    return float8_matmul(*inputs), jax.jvp(jnp.matmul, inputs, changes)[1]

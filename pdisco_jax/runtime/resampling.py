"""PyTorch's resizing rules as [out, in] matrices, since `jax.image` lacks some of them."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# For functions that run on the host in `predict`, and are traced into an export.
AnyArray = TypeVar("AnyArray", np.ndarray, Array)


def enlarge(
    squares: Float[Array, "batch side side channels"], size: int, align_corners: bool = False
) -> Float[Array, "batch size size channels"]:
    return resize(squares, bilinear(squares.shape[1], size, align_corners))


def resize(
    squares: Float[Array, "batch side side channels"], weights: Float[np.ndarray, "size side"]
) -> Float[Array, "batch size size channels"]:
    return jnp.einsum("yh,bhwk,xw->byxk", weights, squares, weights, precision="highest")


def by_patch(
    squares: Float[Array, "batch side side channels"], grid: int
) -> Float[Array, "batch grid grid channels"]:
    """The means over each patch."""
    times = squares.shape[1] // grid
    return squares.reshape(-1, grid, times, grid, times, squares.shape[-1]).mean(axis=(2, 4))


def bilinear(size_in: int, size_out: int, align_corners: bool = False) -> np.ndarray:
    return linear_weights(_sources(size_in, size_out, align_corners), size_in)


def linear_weights(positions: AnyArray, size_in: int) -> AnyArray:
    """The weights `[..., size_in]` that interpolate at these positions, with replicated edges."""
    xp = positions.__array_namespace__()
    distances = xp.abs(positions.clip(0, size_in - 1)[..., None] - xp.arange(size_in))
    return xp.maximum(1 - distances, 0).astype(np.float32)


def bicubic(size_in: int, size_out: int, align_corners: bool = False) -> np.ndarray:
    """Keys' kernel with a = -0.75, replicated edges and no antialiasing."""
    a = -0.75
    source = _sources(size_in, size_out, align_corners)[:, None]
    taps = np.floor(source) + np.arange(-1, 3)
    x = np.abs(source - taps)
    weights = np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4))
    reads = taps.clip(0, size_in - 1)[..., None] == np.arange(size_in)
    return np.einsum("ot,oti->oi", weights, reads).astype(np.float32)


def _sources(size_in: int, size_out: int, align_corners: bool) -> np.ndarray:
    if align_corners:
        return np.linspace(0, size_in - 1, size_out)
    return (np.arange(size_out) + 0.5) * size_in / size_out - 0.5

"""The four scores of part prototypes, from any method's K maps for the true class."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pdisco_jax.data.views import IMAGENET_STD, Normalisation
from pdisco_jax.methods.per_class import COVERED
from pdisco_jax.metrics.agreement import Keypoints
from pdisco_jax.metrics.state import Scores, State
from pdisco_jax.runtime import resampling

Activations = Float[Array, "batch grid grid parts"]
Hits = Bool[Array, "batch parts points"]

SIDE = 224  # pixels, whatever the model's own
REACH = 36  # of the box round a peak
_CONSISTENT = 80  # percent of the images


def perturbed(
    images: Array, normalisation: Normalisation, keys: PRNGKeyArray, wanted: Bool[Array, ""]
) -> Array:
    """Stability's noise, as strong in pixels under any normalisation. As a branch, it saves a compilation."""
    scale = np.divide(IMAGENET_STD, normalisation.std, dtype=np.float32)

    def add_noise(image: Array, key: PRNGKeyArray) -> Array:
        return image + scale * jnp.clip(0.2 * jax.random.normal(key, image.shape), -0.25, 0.25)

    return jax.lax.cond(wanted, jax.vmap(add_noise), lambda images, _: images, images, keys)


def keypoints_hit(activations: Activations, keypoints: Keypoints, size: int) -> Hits:
    """Which visible keypoints lie in the box round each map's peak."""
    halved = _halved(activations)
    peaks = _peaks(halved, resampling.bicubic(halved.shape[1], SIDE))[:, :, None]
    points = (keypoints[:, None, :, :2] * (SIDE / size)).astype(jnp.int32)
    inside = (points >= jnp.maximum(peaks - REACH, 0)) & (points <= jnp.minimum(peaks + REACH, SIDE))
    return inside.all(axis=-1) & (keypoints[:, None, :, 2] > 0)


class Consistency(State):
    """The share of a class's parts that keep to one keypoint."""

    hits: Int[Array, "classes parts points"]
    visible: Int[Array, "classes points"]

    @classmethod
    def of(cls, hits: Hits, keypoints: Keypoints, is_class: Bool[Array, "batch classes"]) -> Self:
        return cls(_by_class(hits, is_class), _by_class(keypoints[..., 2] > 0, is_class))

    def compute(self) -> Scores:
        consistent = (100 * self.hits >= _CONSISTENT * np.maximum(self.visible, 1)[:, None]).any(axis=-1)
        scored = consistent[self.visible.any(axis=-1)]
        return {"consistency": 100 * float(scored.mean())} if scored.size else {}


class Stability(State):
    """How often noise leaves a part on the same keypoints."""

    same: Int[Array, "classes parts"]
    seen: Int[Array, " classes"]

    @classmethod
    def of(cls, hits: Hits, noisy_hits: Hits, is_class: Bool[Array, "batch classes"]) -> Self:
        return cls(_by_class((hits == noisy_hits).all(axis=-1), is_class), is_class.sum(axis=0))

    def compute(self) -> Scores:
        present = self.seen > 0
        return {"stability": 100 * float(np.mean(self.same[present] / self.seen[present, None]))}


class Distinctiveness(State):
    """How little the boxes round the peaks overlap. It needs two parts."""

    apart: Average

    @classmethod
    def of(cls, activations: Activations) -> Self:
        peaks = _peaks(halved := _halved(activations), resampling.bilinear(halved.shape[1], SIDE))
        first, second = np.triu_indices(peaks.shape[1], 1)
        shared = jnp.maximum(2 * REACH - jnp.abs(peaks[:, first] - peaks[:, second]), 0).prod(axis=-1)
        overlaps = shared / (2 * (2 * REACH) ** 2 - shared)
        return cls(Average.from_model_output(100 * (1 - overlaps.mean(axis=1))))

    def compute(self) -> Scores:
        return {"distinctiveness": float(self.apart.compute())}


class Comprehensiveness(State):
    """How well the maps' strong regions together cover the object."""

    overlap: Average

    @classmethod
    def of(cls, activations: Activations, masks: Bool[Array, "batch size size"]) -> Self:
        enlarged = resampling.enlarge(_halved(activations), masks.shape[1])
        low, high = (extreme(enlarged, axis=(1, 2), keepdims=True) for extreme in (jnp.min, jnp.max))
        covered = ((enlarged - low >= COVERED * (high - low)) & (high - low > 1e-6)).any(axis=-1)
        both, either = (covered & masks).sum(axis=(1, 2)), (covered | masks).sum(axis=(1, 2))
        return cls(Average.from_model_output(100 * both / jnp.maximum(either, 1)))

    def compute(self) -> Scores:
        return {"comprehensiveness": float(self.overlap.compute())}


def peak_of(activation: Float[np.ndarray, "grid grid"]) -> tuple[float, float]:
    """x and y of the highest patch's centre, as shares of the side."""
    row, column = divmod(int(activation.argmax()), len(activation))
    return (column + 0.5) / len(activation), (row + 0.5) / len(activation)


def _halved(activations: Activations) -> Activations:
    """On an even grid this is 2 x 2 average pooling."""
    return resampling.enlarge(activations, max(activations.shape[1] // 2, 1))


def _peaks(activations: Activations, weights: np.ndarray) -> Int[Array, "batch parts 2"]:
    """x and y of each enlarged map's first maximum. One part is enlarged at a time, to bound the memory."""

    def peak(maps: Array) -> Array:
        return resampling.resize(maps[..., None], weights).reshape(len(maps), -1).argmax(axis=1)

    return jnp.stack(jnp.divmod(jax.lax.map(peak, jnp.moveaxis(activations, -1, 0)).T, SIDE)[::-1], axis=-1)


def _by_class(flags: Array, is_class: Bool[Array, "batch classes"]) -> Array:
    return jnp.tensordot(is_class.T.astype(jnp.float32), flags.astype(jnp.float32), 1).astype(jnp.int32)

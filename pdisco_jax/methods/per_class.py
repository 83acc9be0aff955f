"""What the methods share in which each class has its own K prototypes."""

from collections.abc import Iterable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pdisco_jax.backbones.base import Grid
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.head import FULL, Head, Outputs, unit

Similarities = Float[Array, "batch grid grid classes parts"]
Prototypes = Float[Array, "classes parts width"]
Peaks = Float[Array, "batch classes parts"]

_SOFTNESS = 0.05  # of the maps' edges
COVERED = 0.6  # of an activation's range, as in comprehensiveness


class PerClassHead(Head):
    parts_per_class = True

    def aggregate(self, peaks: Peaks) -> Peaks:
        """Each prototype's score for its class. A class's learned weights average 1."""
        weights = self.param("classifier", nn.initializers.constant(0.2), peaks.shape[1:])
        # Fused into the backward pass, the softmax makes a kernel that XLA fails to compile for an H100.
        return peaks * self.num_parts * jax.lax.optimization_barrier(jax.nn.softmax(weights))

    def outputs(
        self,
        patches: Grid,
        similarities: Similarities,
        scores: Peaks,
        shown: Int[Array, " batch"] | None,
        background: Float[Array, "batch grid grid"] | None = None,
    ) -> Outputs:
        """`scores` add up to the logits. A patch goes to its most active prototype or to the background."""
        logits = scores.sum(axis=-1)
        activations = of_class(similarities, logits.argmax(axis=-1) if shown is None else shown)
        rivals = activations
        if background is None:
            low, high = (extreme(activations, axis=(1, 2), keepdims=True) for extreme in (jnp.min, jnp.max))
            rivals = (activations - low) / jnp.maximum(high - low, 1e-12)
            background = jnp.full(activations.shape[:-1], COVERED)
        maps = jax.nn.softmax(self.enlarged(jnp.concatenate([rivals, background[..., None]], -1)) / _SOFTNESS)
        return Outputs(maps, at_peaks(patches, activations), self.num_parts * scores.mT, logits, activations)


class PerClassMethod(Method):
    settings = {
        "data.framing": "box",
        "data.augmentation": "distort",
        "data.passes": 40,
        "model.backbone_mode": "frozen",
        "model.num_parts": 5,
        "optimizer.clip_norm": 0,
        "optimizer.rates.backbone": 1e-4,
        "train.group_size": 1,
    }


class Match(NamedTuple):
    image: int  # its place among those searched
    activation: Float[np.ndarray, "grid grid"]
    embedding: Float[np.ndarray, " width"]


def nearest_patches(images: Iterable[tuple[int, Outputs]]) -> dict[tuple[int, int], Match]:
    """Each prototype's best match, by class and part, from each image's label and that class's outputs."""
    nearest: dict[tuple[int, int], Match] = {}
    for index, (label, outputs) in enumerate(images):
        assert outputs.activations is not None
        for part, activation in enumerate(np.moveaxis(np.asarray(outputs.activations), -1, 0)):
            if (label, part) not in nearest or activation.max() > nearest[label, part].activation.max():
                nearest[label, part] = Match(index, activation.copy(), np.array(outputs.embeddings[part]))
    return nearest


def cosines(tokens: Grid, prototypes: Prototypes) -> Similarities:
    return jnp.einsum("bhwd,ckd->bhwck", unit(tokens), unit(prototypes), precision=FULL)


def of_class(
    similarities: Similarities, classes: Int[Array, " batch"]
) -> Float[Array, "batch grid grid parts"]:
    return jnp.take_along_axis(similarities, classes[:, None, None, None, None], axis=3)[:, :, :, 0]


def at_peaks(
    patches: Grid, activations: Float[Array, "batch grid grid parts"]
) -> Float[Array, "batch parts width"]:
    peaks = jax.lax.collapse(activations, 1, 3).argmax(axis=1)
    return jnp.take_along_axis(jax.lax.collapse(patches, 1, 3), peaks[..., None], axis=1)

"""What every method's head takes and gives."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdisco_jax import resampling

# A TPU's default would round a head's products to bfloat16.
FULL = jax.lax.Precision.HIGHEST

Maps = Float[Array, "batch height width channels"]
Embeddings = Float[Array, "batch channels width"]


class Outputs(NamedTuple):
    maps: Maps  # K parts, then the background. They sum to 1
    embeddings: Embeddings
    part_logits: Float[Array, "batch parts classes"]  # their mean is the logits
    logits: Float[Array, "batch classes"]
    activations: Float[Array, "batch grid grid parts"] | None = None  # of one class's own prototypes
    concepts: Float[Array, "batch concepts"] | None = None  # logits
    concept_scores: Float[Array, "batch concepts"] | None = None  # what each adds to that class's logit

    @property
    def contributions(self) -> Float[Array, "batch parts classes"]:
        return contributions_of(self.part_logits)

    def of_image(self, index: int) -> "Outputs":
        return jax.tree.map(lambda x: x[index], self)


class Head(nn.Module):
    """From a grid of tokens to `Outputs`. Its fields are stored with the model."""

    # Such a head takes `shown`: the class whose maps it gives, by default the predicted one.
    parts_per_class: ClassVar[bool] = False
    takes_noise: ClassVar[bool] = False  # Gumbel's, as `noise`
    classifies: ClassVar[bool] = True
    has_background: ClassVar[bool] = True

    num_parts: int
    num_classes: int
    enlargement: int = 1  # how much finer than the tokens the returned maps are
    concepts: tuple[str, ...] = ()

    def enlarged(self, scores: Maps) -> Maps:
        """Saturated maps know an edge only to the nearest cell. Their logits know where in the cell it is."""
        return (
            resampling.enlarge(scores, scores.shape[1] * self.enlargement) if self.enlargement > 1 else scores
        )


def contributions_of(part_logits: Any) -> Any:
    """They add up to the logits."""
    return part_logits / part_logits.shape[-2]


def unit(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x**2, axis, keepdims=True), 1e-8**2))


def closeness(tokens: Array, centres: Float[Array, "count width"]) -> Array:
    """-|z - p|² without |z|², which is large and cancels in a softmax."""
    return 2 * jnp.matmul(tokens, centres.T, precision=FULL) - jnp.sum(centres**2, axis=-1)

"""What every method's head takes and gives."""

import dataclasses
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.resampling import AnyArray

# A TPU's default would round a head's matmuls to bfloat16.
FULL = jax.lax.Precision.HIGHEST

Maps = Float[Array, "batch height width channels"]
Embeddings = Float[Array, "batch channels width"]


class Summary(NamedTuple):
    """The unit mean token of each part and of the whole object, and how sure the foreground is."""

    parts: Float[Array, "batch parts width"]
    object: Float[Array, "batch width"]
    uncertainty: Float[Array, " batch"]  # the undecided area, as a share of the object's


class Outputs(NamedTuple):
    maps: Maps  # K parts, then the background. They sum to 1
    embeddings: Embeddings
    part_logits: Float[Array, "batch parts classes"] | None = None  # None with no classifier
    logits: Float[Array, "batch classes"] | None = None  # the mean of those over the parts
    activations: Float[Array, "batch grid grid parts"] | None = None  # of one class's own prototypes
    concepts: Float[Array, "batch concepts"] | None = None  # logits
    concept_scores: Float[Array, "batch concepts"] | None = None  # what each adds to that class's logit
    # A model adds these two outside training.
    summary: Summary | None = None
    of_true_class: "Outputs | None" = None  # if each class has its own parts, and the label is known

    @property
    def contributions(self) -> Float[Array, "batch parts classes"]:
        """Each part's share of the logits. It needs a classifier."""
        assert self.part_logits is not None
        return contributions_of(self.part_logits)


class Head(nn.Module):
    """From a grid of tokens to `Outputs`. Its fields are stored with the model."""

    # Such a head takes `shown`: the class whose maps it gives, by default the predicted one.
    parts_per_class: ClassVar[bool] = False
    takes_noise: ClassVar[bool] = False  # Gumbel's, as `noise`
    has_background: ClassVar[bool] = True
    # The key in `optimizer.rates` for each top-level parameter or layer. The others use "classifier".
    rate_groups: ClassVar[dict[str, str]] = {}
    no_weight_decay: ClassVar[tuple[str, ...]] = ()  # besides vectors, which never decay

    num_parts: int
    num_classes: int  # 0 with no labels
    enlargement: int = 1  # how much finer than the tokens the returned maps are
    concepts: tuple[str, ...] = ()

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name not in ("parent", "name")]

    @nn.nowrap
    def buffer(self, name: str, shape: tuple[int, ...]) -> Array:
        """A variable that gradients do not change, which starts as small noise."""
        return self.variable("buffers", name, lambda: 0.02 * jax.random.normal(self.make_rng(), shape)).value

    def enlarged(self, scores: Maps) -> Maps:
        """Part logits at the maps' resolution. Unlike saturated maps, they place an edge within a patch."""
        side = scores.shape[1] * self.enlargement
        return resampling.enlarge(scores, side) if self.enlargement > 1 else scores


def contributions_of(part_logits: AnyArray) -> AnyArray:
    """Each part's share of the logits, such that the shares sum to them."""
    return part_logits / part_logits.shape[-2]


def unit(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x**2, axis, keepdims=True), 1e-8**2))


def closeness(tokens: Array, centres: Float[Array, "count width"]) -> Array:
    """-|z - p|² without |z|², which is large and cancels in a softmax."""
    return 2 * jnp.matmul(tokens, centres.T, precision=FULL) - jnp.sum(centres**2, axis=-1)

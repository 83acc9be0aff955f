"""Assigns tokens to parts, pools each part, and classifies by the parts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pdisco_jax.methods.head import FULL, Embeddings, Head, Maps, Outputs, closeness

_MODULATION = ("modulation_scale", "modulation_bias")


def pool(maps: Maps, tokens: Array) -> Embeddings:
    """Each part's weighted sum of tokens, divided by the number of patches and not by its mass."""
    return jnp.einsum("bhwk,bhwd->bkd", maps, tokens, precision=FULL) / (maps.shape[1] * maps.shape[2])


def _uniform_by_width(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
    bound = shape[-1] ** -0.5
    return jax.random.uniform(key, shape, minval=-bound, maxval=bound)


class PartHead(Head):
    takes_noise = True
    no_weight_decay = tuple(f"head/{name}" for name in _MODULATION)
    rate_groups = {"prototypes": "prototypes", **dict.fromkeys(_MODULATION, "modulation")}

    modulation: str = "layer_norm"  # "scale" is PDiscoNet's
    gumbel: bool = True  # whether it was trained with noise
    hard_maps: bool = False
    temperature: float = 1.0

    @nn.compact
    def __call__(
        self,
        tokens: Float[Array, "batch height width features"],
        noise: Maps | None = None,
        dropout: Float[Array, "batch parts"] | None = None,
    ) -> Outputs:
        """`noise` is Gumbel(0, 1), and `dropout` is a factor for each part. Both are for training."""
        features = tokens.shape[-1]
        scores = self._score(tokens, noise)
        embeddings = self._modulate(pool(self._assign(scores), tokens))
        maps = self._assign(self.enlarged(scores))
        if not self.num_classes:
            return Outputs(maps, embeddings)
        parts = embeddings[:, :-1] if dropout is None else embeddings[:, :-1] * dropout[..., None]
        classifier = self.param("classifier", nn.initializers.normal(0.02), (features, self.num_classes))
        part_logits = jnp.matmul(parts, classifier, precision=FULL)
        return Outputs(maps, embeddings, part_logits, part_logits.mean(axis=1))

    def _score(self, tokens: Array, noise: Maps | None) -> Maps:
        prototypes = self.param("prototypes", _uniform_by_width, (self.num_parts + 1, tokens.shape[-1]))
        logits = closeness(tokens, prototypes)
        return logits + noise if self.gumbel and noise is not None else logits

    def _assign(self, scores: Maps) -> Maps:
        maps = jax.nn.softmax(scores / self.temperature)
        if self.hard_maps:  # one-hot values with the soft maps' gradient
            return jax.nn.one_hot(maps.argmax(-1), maps.shape[-1]) + (maps - jax.lax.stop_gradient(maps))
        return maps

    def _modulate(self, pooled: Embeddings) -> Embeddings:
        if self.modulation == "none":
            return pooled
        scale = self.param("modulation_scale", nn.initializers.ones, pooled.shape[1:])
        if self.modulation == "scale":
            return pooled * scale
        bias = self.param("modulation_bias", nn.initializers.zeros, pooled.shape[1:])
        # The authors' code takes the statistics over all parts together; the paper reads as part by part.
        return jax.nn.standardize(pooled, axis=(1, 2), epsilon=1e-5) * scale + bias

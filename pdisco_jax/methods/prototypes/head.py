"""Compares every token with every class's prototypes, and classifies by the best matches."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pdisco_jax.backbones.base import Grid
from pdisco_jax.methods.head import FULL, Outputs
from pdisco_jax.methods.per_class import Peaks, PerClassHead, cosines


class PrototypeHead(PerClassHead):
    temperature: float = 0.2

    @nn.compact
    def __call__(self, tokens: Grid, shown: Int[Array, " batch"] | None = None) -> Outputs:
        shape = (self.num_classes + 1, self.num_parts, tokens.shape[-1])  # the last class is the background
        everything = cosines(tokens, self.buffer("prototypes", shape))
        similarities, background = everything[..., :-1, :], everything[..., -1, :].max(axis=-1)
        peaks = similarities.max(axis=(1, 2)) / self.temperature
        if not self.concepts:
            return self.outputs(tokens, similarities, self.aggregate(peaks), shown, background)

        # Both layers are linear, so each logit still splits exactly among the K prototypes' places.
        by_part = self._layer("concept", (peaks - peaks.mean(axis=1, keepdims=True)).mT, len(self.concepts))
        scores: Peaks = self._layer("class", by_part, self.num_classes, shared=True).mT
        concepts = by_part.sum(axis=1)
        chosen = scores.sum(axis=-1).argmax(axis=-1) if shown is None else shown
        concept_scores = concepts * self.get_variable("params", "class_kernel").T[chosen]
        outputs = self.outputs(tokens, similarities, scores, shown, background)
        return outputs._replace(concepts=concepts, concept_scores=concept_scores)

    def _layer(
        self, name: str, x: Float[Array, "batch parts inputs"], outputs: int, shared: bool = False
    ) -> Array:
        """A linear layer's output, as each part's share of it."""
        shape = (x.shape[-1], outputs) if shared else (*x.shape[1:], outputs)
        kernel = self.param(f"{name}_kernel", nn.initializers.normal(0.02), shape)
        bias = self.param(f"{name}_bias", nn.initializers.zeros, (outputs,))
        shares = jnp.einsum("bki,io->bko" if shared else "bki,kio->bko", x, kernel, precision=FULL)
        return shares + bias / self.num_parts

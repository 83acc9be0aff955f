"""The refiner: gives a head's coarse maps the object's true outline."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from pdisco_jax.masks import crf
from pdisco_jax.masks.crf import Colours
from pdisco_jax.masks.probe import Probe, foreground_scores
from pdisco_jax.runtime import resampling

CoarseMaps = Float[Array, "batch grid grid channels"]  # the parts, and then the background
Scores = Float[Array, "batch grid grid"]


class CrfRefiner(struct.PyTreeNode):
    """Decides the foreground of an object's crop, and moves it onto colour edges with a CRF.

    Attributes:
      probe: scores the foreground. It is None if the parts were taught, as the head then knows it best.
      parts_follow_edges: whether borders between parts move onto edges too. That suits many parts that a
        person draws, and not parts that were found, which need not follow a pattern's edges.
    """

    probe: Probe | None
    parts_follow_edges: bool = struct.field(pytree_node=False, default=False)

    def scores(self, maps: CoarseMaps, tokens: Float[Array, "batch grid grid width"]) -> Scores:
        """Each patch's foreground score, from the head's maps and the frozen backbone's tokens."""
        if self.probe is not None:
            return foreground_scores(self.probe, tokens)
        settings = crf.CRF
        logits = jnp.log(maps[..., :-1].sum(axis=-1) + 1e-30) - jnp.log(maps[..., -1] + 1e-30)
        scores = settings.scores_per_taught_logit * logits
        if self.parts_follow_edges:
            return settings.highest_taught_score * jnp.tanh(scores / settings.highest_taught_score)
        return settings.taught_gain * scores

    def refine(
        self, maps: CoarseMaps, scores: Scores, colours: Colours | None = None
    ) -> Float[Array, "batch side side channels"]:
        """Maps whose background is the refiner's own.

        They have the resolution of `colours`. Without any, they stay on the patches and cost no CRF.
        """
        if colours is None:
            inside = jax.nn.sigmoid(crf.CRF.logits_per_score * scores)
        else:
            inside = jax.nn.sigmoid(crf.foreground_logits(scores, colours))
        logits = resampling.enlarge(jnp.log(maps[..., :-1] + 1e-30), inside.shape[1])
        if colours is not None and self.parts_follow_edges:
            logits = crf.part_logits(logits, inside, colours)
        inside = inside[..., None]
        return jnp.concatenate([inside * jax.nn.softmax(logits), 1 - inside], axis=-1)

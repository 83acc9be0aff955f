"""A linear probe that tells an object's tokens from the background's."""

import jax
import numpy as np
from jaxtyping import Float

from pdisco_jax.runtime.resampling import AnyArray

Probe = Float[np.ndarray, " width+1"]  # the weights, and then a bias


def foreground_scores(probe: Probe, tokens: AnyArray) -> AnyArray:
    """A score for each of the tokens `[..., width]`. It is above 0 on an object, and scores span about 1."""
    with jax.default_matmul_precision("highest"):
        return tokens @ probe[:-1] + probe[-1]

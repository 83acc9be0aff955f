"""Each prototype's most similar patch among its own class's training images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from pdisco_jax.data.dataset import Example
from pdisco_jax.data.transforms import View
from pdisco_jax.methods.network import Params
from pdisco_jax.metrics.activations import peak_of
from pdisco_jax.training.forward import Forward
from pdisco_jax.weights.exemplars import THUMBNAIL, Exemplar, Exemplars


class Patch(NamedTuple):
    activation: float
    example: Example
    place: tuple[float, float]  # x and y, as shares of the view
    embedding: np.ndarray


def nearest_patches(
    forward: Forward, params: Params, examples: Sequence[Example]
) -> dict[tuple[int, int], Patch]:
    """By class and part. A class with no images has none."""
    nearest: dict[tuple[int, int], Patch] = {}
    for example, seen in zip(examples, forward.each(params, examples, "Finding patches"), strict=True):
        activations = np.asarray(seen.scored.activations)
        for part, activation in enumerate(activations.max(axis=(0, 1))):
            if (key := (example.label, part)) not in nearest or activation > nearest[key].activation:
                embedding = np.array(seen.scored.embeddings[part])
                nearest[key] = Patch(activation, example, peak_of(activations[..., part]), embedding)
    return nearest


def projected(forward: Forward, examples: Sequence[Example], params: Params) -> Params:
    """Each prototype replaced by its nearest patch."""
    prototypes = np.array(params["head/prototypes"])
    for key, patch in nearest_patches(forward, params, examples).items():
        prototypes[key] = patch.embedding
    return {"head/prototypes": prototypes}


def find_exemplars(forward: Forward, params: Params, examples: Sequence[Example]) -> Exemplars:
    view = View(THUMBNAIL, forward.network.framing)

    def pictured(patch: Patch) -> Exemplar:
        return Exemplar.of(view.plain(patch.example), patch.example.name, patch.place)

    nearest = nearest_patches(forward, params, examples)
    with ThreadPoolExecutor() as pool:
        return dict(zip(nearest, pool.map(pictured, nearest.values()), strict=True))

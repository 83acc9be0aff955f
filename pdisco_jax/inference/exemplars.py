"""Pictures each prototype by its most similar patch among its own class's training images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.views import View
from pdisco_jax.inference.forward import Forward
from pdisco_jax.methods.per_class import Match, nearest_patches
from pdisco_jax.metrics.activations import peak_of
from pdisco_jax.weights.exemplars import THUMBNAIL, Exemplar, Exemplars


def find_exemplars(forward: Forward, params: Params, examples: Sequence[Example]) -> Exemplars:
    def pictured(match: Match) -> Exemplar:
        pixels = View(THUMBNAIL, forward.network.framing).plain(example := examples[match.image])
        return Exemplar.of(pixels, example.name, peak_of(match.activation))

    nearest = nearest_patches(forward.of_own_classes(examples, params))
    with ThreadPoolExecutor() as pool:
        return dict(zip(nearest, pool.map(pictured, nearest.values()), strict=True))

"""A frozen backbone's features for each image's test view."""

import dataclasses
import hashlib
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import PIL
from jax.sharding import Mesh
from jaxtyping import Array

from pdisco_jax import devices, hosts
from pdisco_jax.data.dataset import Example, digest_of_images
from pdisco_jax.data.pipeline import evaluation_batches
from pdisco_jax.data.transforms import Normalisation
from pdisco_jax.devices import BY_IMAGE, REPLICATED
from pdisco_jax.methods.base import Network, Params
from pdisco_jax.training.inference import ahead, default_batch_size, with_progress
from pdisco_jax.weights.model import fingerprint

_VERSION = 1  # of what a record means: raise it when the test view or `ViT.features` changes


class Encoder:
    """Gives a 16-bit record of `Network.features` for each image."""

    def __init__(self, network: Network, params: Params, mesh: Mesh) -> None:
        self._spec, self._mesh = network.backbone.spec, mesh
        self._batch_size = default_batch_size(self._spec, mesh)
        backbone = {name: x for name, x in params.items() if name.startswith("backbone/")}
        self._params = devices.place(network.cast_for_products(backbone), mesh)
        precision = network.backbone.compute.precision
        self._identity = (
            _VERSION,
            fingerprint(backbone),
            self._spec,
            precision,
            Normalisation(),
            PIL.__version__,
        )

        def encode(params: Params, pixels: Array) -> dict[str, Array]:
            return jax.tree.map(
                lambda x: x.astype(np.float16), network.features(params, Normalisation()(pixels))
            )

        self._encode = jax.jit(devices.per_device(encode, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE))
        cells = (self._spec.grid,) * 2
        shapes = {"tokens": (*cells, self._spec.width), "attention": cells, "likeness": cells}
        self.record = np.dtype([(name, np.float16, shape) for name, shape in shapes.items()])

    def key(self, examples: Sequence[Example]) -> str:
        """Differs whenever the records would: with the weights, the images' bytes or the preprocessing."""
        decoder = type(examples[0].image).__name__
        return hashlib.sha256(
            repr((self._identity, decoder, digest_of_images(examples))).encode()
        ).hexdigest()

    def encode(self, examples: Sequence[Example]) -> Iterator[np.void]:
        bare = [dataclasses.replace(example, foreground=None, part_labels=None) for example in examples]
        results = (
            (batch["valid"], self._encode(self._params, devices.place(batch["image"], self._mesh, BY_IMAGE)))
            for batch in evaluation_batches(bare, size=self._spec.image_size, batch_size=self._batch_size)
        )
        for result in with_progress(ahead(results), "Encoding", len(examples), self._batch_size):
            valid, features = hosts.gather(result)  # training shuffles, so every host needs them all
            records = np.empty(len(valid), self.record)
            for name, values in features.items():
                records[name] = values
            yield from records[valid]

    def seconds_per_image(self, examples: Sequence[Example]) -> float:
        few = examples[: 4 * self._batch_size]
        list(self.encode(few[:1]))  # compiles
        start = time.perf_counter()
        list(self.encode(few))
        return (time.perf_counter() - start) / len(few)

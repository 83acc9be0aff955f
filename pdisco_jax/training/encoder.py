"""A frozen backbone's features, as a 16-bit record for each view of each image."""

import dataclasses
import functools
import hashlib
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import PIL
from jax.sharding import Mesh
from jaxtyping import Array

from pdisco_jax import devices, hosts
from pdisco_jax.backbones.grids import Features
from pdisco_jax.data.dataset import Example, digest_of_images
from pdisco_jax.data.pipeline import Batch, view_batches
from pdisco_jax.data.transforms import View
from pdisco_jax.devices import BY_IMAGE, REPLICATED
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.network import Params, within
from pdisco_jax.metrics.activations import perturbed
from pdisco_jax.training.batching import ahead, default_batch_size, with_progress
from pdisco_jax.training.step import image_keys, random_key
from pdisco_jax.weights.model import fingerprint

_VERSION = 2  # of what a record means: raise it when a view, `features` or a method's `encode` changes


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Which views of each image are encoded. Equal ones give equal records."""

    view: View
    count: int = 1
    noisy: bool = False  # with stability's noise, for seed 0
    extras: str = ""  # the method's
    # Whether it is random, so that pixels cannot stand in for it. The fields above decide that.
    is_drawn: bool = dataclasses.field(default=False, repr=False)


class Encoder:
    def __init__(self, method: Method, params: Params, mesh: Mesh) -> None:
        network = method.network
        self._method, self._mesh = method, mesh
        self._batch_size = default_batch_size(network.backbone.spec, mesh)
        self._scopes = {scope: within(scope, params) for scope in ("backbone", "guide")}
        frozen = self._scopes["backbone"] | self._scopes["guide"]
        self._params = devices.place(network.cast_for_products(frozen), mesh)
        self._program = devices.jit(self._sharded, static_argnums=0)

    def record(self, encoding: Encoding) -> np.dtype:
        side, count = encoding.view.size, self._batch_size
        batch = {
            "image": jax.ShapeDtypeStruct((count, side, side, 3), np.uint8),
            "index": np.zeros(count, np.int32),
        }
        shapes = self._program.eval_shape(encoding.extras, self._params, batch, encoding.noisy)
        return np.dtype([(name, x.dtype, x.shape[1:]) for name, x in shapes.items()])

    def key(self, encoding: Encoding, examples: Sequence[Example]) -> str:
        """Differs whenever the records would: with the weights, the images' bytes or the preprocessing."""
        network = self._method.network
        model = (
            self._fingerprints[: 2 if encoding.extras else 1],
            network.backbone.spec,
            network.backbone.compute.precision,
        )
        boxes = [
            None if x.box is None else tuple(map(float, x.box)) for x in examples if network.framing == "box"
        ]
        images = type(examples[0].image).__name__, digest_of_images(examples), boxes
        identity = _VERSION, model, network.normalisation, PIL.__version__, encoding, images
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def encode(self, encoding: Encoding, examples: Sequence[Example]) -> Iterator[np.void]:
        """Each example's views in turn."""
        record = self.record(encoding)

        def started(batch: Batch) -> tuple[np.ndarray, Features]:
            valid = batch.pop("valid")
            placed = devices.place(batch, self._mesh, BY_IMAGE)
            return valid, self._program(encoding.extras, self._params, placed, encoding.noisy)

        batches = view_batches(examples, encoding.view, each=encoding.count, batch_size=self._batch_size)
        count = len(examples) * encoding.count
        for result in with_progress(ahead(map(started, batches)), "Encoding", count, self._batch_size):
            valid, features = hosts.gather(result)  # training shuffles, so every host needs them all
            records = np.empty(len(valid), record)
            for name, values in features.items():
                records[name] = values
            yield from records[valid]

    def seconds_per_view(self, encoding: Encoding, examples: Sequence[Example]) -> float:
        few, one_each = examples[: 4 * self._batch_size], dataclasses.replace(encoding, count=1)
        list(self.encode(one_each, few[:1]))  # compiles
        start = time.perf_counter()
        list(self.encode(one_each, few))
        return (time.perf_counter() - start) / len(few)

    @functools.cached_property
    def _fingerprints(self) -> list[str]:
        return [fingerprint(params) for params in self._scopes.values()]

    def _sharded(self, extras: str, params: Params, batch: Batch, noisy: Array) -> Features:
        network = self._method.network

        def encode(params: Params, batch: Batch, noisy: Array) -> Features:
            keys = image_keys(random_key(0, "views"), batch["index"])
            images = perturbed(network.normalisation(batch["image"]), network.normalisation, keys, noisy)
            features = (
                self._method.encode(params, images, keys) if extras else network.features(params, images)
            )
            return jax.tree.map(lambda x: x.astype(np.float16), features)

        specs = (REPLICATED, BY_IMAGE, REPLICATED)
        return devices.per_device(encode, self._mesh, specs, BY_IMAGE)(params, batch, noisy)

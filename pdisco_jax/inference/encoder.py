"""A frozen backbone's features, as a record, mostly of 16-bit numbers, for each view of each image."""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import PIL
from jax.sharding import Mesh
from jaxtyping import Array

from pdisco_jax.backbones.base import Features, Params
from pdisco_jax.data.batches import Batch, view_batches
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.files import digests
from pdisco_jax.data.views import View
from pdisco_jax.inference.forward import default_batch_size
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.network import within
from pdisco_jax.metrics.activations import perturbed
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.devices import BY_IMAGE, REPLICATED
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.rng import image_keys, random_key
from pdisco_jax.weights.model import fingerprint

_VERSION = 6  # of what a record means: raise it when a view or a backbone's `features` changes


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Which views of each image are encoded. Equal ones give equal records."""

    view: View
    count: int = 1
    noisy: bool = False  # with stability's noise, for seed 0
    extras: str = ""  # the digest of the method's extra features
    # Whether it is random, so that pixels cannot stand in for it. The fields above decide that.
    is_random: bool = dataclasses.field(default=False, repr=False)


class Extras(NamedTuple):
    digest: str = ""  # of the program that computes them; empty if there are none
    is_random: bool = False


def trace_extras(method: Method, params: Params) -> Extras:
    """Identifies a method's extra features by their program, so that an edit leaves no stale cache."""
    images = jax.ShapeDtypeStruct((1, *[method.network.view.size] * 2, 3), np.float32)
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))
    traced = jax.make_jaxpr(method.extra_features)(params, images, keys)
    if not traced.out_avals:
        return Extras()
    program = re.sub(r"0x\w+", "", str(traced)).encode()  # functions are printed with their addresses
    digest = hashlib.sha256(b"".join([program, *(np.asarray(x).tobytes() for x in traced.consts)]))
    reads_keys = any(x is traced.jaxpr.invars[-1] for step in traced.eqns for x in step.invars)
    return Extras(digest.hexdigest(), reads_keys)


def _in_float16(x: Array) -> Array:
    """Saturates where a stray activation would become infinite, and spread NaN through a whole image."""
    return x.clip(-(most := np.finfo(np.float16).max), most).astype(np.float16)


class Encoder:
    def __init__(self, method: Method, params: Params, mesh: Mesh) -> None:
        network = method.network
        self._method, self._mesh = method, mesh
        self._batch_size = default_batch_size(network.backbone.spec, mesh)
        self._params = devices.place(network.cast_for_matmuls(params), mesh)
        self._fingerprint = functools.cache(lambda scope: fingerprint(within(scope, params)))
        self._program = devices.jit(self._sharded, static_argnums=0)

    def record(self, encoding: Encoding) -> np.dtype:
        side, count = encoding.view.size, self._batch_size
        images = jax.ShapeDtypeStruct((count, side, side, 3), np.uint8)
        batch = {"image": images, "index": np.zeros(count, np.int32)}
        shapes = self._program.eval_shape(encoding.extras, self._params, batch, encoding.noisy)
        return np.dtype([(name, x.dtype, x.shape[1:]) for name, x in shapes.items()])

    def keys(self, encoding: Encoding, examples: Sequence[Example]) -> list[str]:
        """A name for each example's records, which changes with the weights, the image and its view."""
        network = self._method.network
        scopes = ["backbone", *(self._method.task.backbones if encoding.extras else ())]
        spec, precision = network.backbone.spec, network.backbone.compute.name
        model = list(map(self._fingerprint, scopes)), spec, precision, network.second_look
        shared = repr((_VERSION, model, network.normalisation, PIL.__version__, encoding))
        contents = digests([example.image for example in examples])

        def key(place: int, example: Example) -> str:
            box = example.box is not None and network.framing == "box" and tuple(map(float, example.box))
            seed = (encoding.is_random or encoding.noisy) and place
            own = type(example.image).__name__, contents[place], example.region or box, seed
            return hashlib.sha256(f"{shared}{own}".encode()).hexdigest()

        return [key(*pair) for pair in enumerate(examples)]

    def encode(
        self, encoding: Encoding, examples: Sequence[Example], places: Sequence[int] | None = None
    ) -> Iterator[np.ndarray]:
        """The records of each example's views, for those at these `places` or for all."""
        places = range(len(examples)) if places is None else places
        records = self._records(encoding, [examples[place] for place in places], places)
        while views := list(itertools.islice(records, encoding.count)):
            yield np.array(views)

    def _records(
        self, encoding: Encoding, examples: Sequence[Example], places: Sequence[int]
    ) -> Iterator[np.void]:
        record = self.record(encoding)

        def started(batch: Batch) -> tuple[np.ndarray, Features]:
            valid = batch.pop("valid")
            placed = devices.place(batch, self._mesh, BY_IMAGE)
            return valid, self._program(encoding.extras, self._params, placed, encoding.noisy)

        batches = view_batches(
            examples, encoding.view, places=places, each=encoding.count, batch_size=self._batch_size
        )
        count = len(examples) * encoding.count
        for result in with_progress(
            devices.streamed(started, batches, self._mesh), "Encoding", count, self._batch_size
        ):
            valid, features = hosts.gather(result)  # training shuffles, so every host needs them all
            records = np.empty(len(valid), record)
            for name, values in features.items():
                records[name] = values
            yield from records[valid]

    def recompute(self, batch: Batch, extras: str = "") -> Batch:
        """A host's batch with any pixels replaced by the features that a cache would hold."""
        if "image" not in batch:
            return batch
        images, size = batch.pop("image"), self._batch_size // jax.process_count()

        def encoded(start: int) -> Features:
            # Batches of the cache's size, since a matmul's rounding depends on its shape.
            rows = np.arange(start, start + size, dtype=np.int32)
            pixels = {"image": images.take(rows, axis=0, mode="clip"), "index": rows}
            features = self._program(extras, self._params, devices.place(pixels, self._mesh, BY_IMAGE), False)
            return jax.tree.map(lambda x: hosts.own_share(x.T).T, hosts.gather(features))

        pieces = map(encoded, range(0, len(images), size))
        return batch | {"features": jax.tree.map(lambda *x: np.concatenate(x)[: len(images)], *pieces)}

    def _sharded(self, extras: str, params: Params, batch: Batch, noisy: Array) -> Features:
        method, network = self._method, self._method.network

        def encode(params: Params, batch: Batch, noisy: Array) -> Features:
            keys = image_keys(random_key(0, "views"), batch["index"])
            images = perturbed(network.normalisation(batch["image"]), network.normalisation, keys, noisy)
            features = method.encode(params, images, keys) if extras else network.features(params, images)
            is_wide = network.backbone.spec.needs_float32
            return {name: x if is_wide(name) else _in_float16(x) for name, x in features.items()}

        specs = (REPLICATED, BY_IMAGE, REPLICATED)
        return devices.per_device(encode, self._mesh, specs, BY_IMAGE)(params, batch, noisy)

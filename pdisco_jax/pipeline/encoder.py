"""Computes a frozen backbone's features for views of examples, mostly as 16-bit numbers."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
import PIL
from jaxtyping import Array, PRNGKeyArray

from pdisco_jax.backbones.base import Features, Params, fingerprint, within
from pdisco_jax.data.batches import Batch, read_in_order, stack
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.views import View
from pdisco_jax.masks import crf
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.network import Network
from pdisco_jax.pipeline.model import crf_colours
from pdisco_jax.pipeline.programs import noisy_inputs
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import Batcher, Program, Row, with_settings
from pdisco_jax.runtime.rng import image_keys, random_key

ViewFeatures = dict[str, np.ndarray]  # one view's `Features`, on the host

_VERSION = 7  # of what cached features mean: raise it when a view or a backbone's `features` changes


class Extras(NamedTuple):
    """A method's `extra_features`, known by their program, so that an edit to it leaves no stale cache."""

    digest: str = ""  # empty if there are none
    is_random: bool = False


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Which views of each example are encoded. Equal ones give equal features."""

    view: View
    count: int = 1
    noisy: bool = False  # with stability's noise, for seed 0
    extras: Extras = dataclasses.field(default_factory=Extras)

    @property
    def is_drawn(self) -> bool:
        """Whether its views are random, so that fresh ones cannot stand in for them."""
        return bool(self.view.augmentation) or self.extras.is_random


class Encoder:
    """A method's frozen backbones, on this host's devices.

    Attributes:
      network: the method's.
      batcher: runs its programs.
    """

    def __init__(self, method: Method, backbones: Params, batcher: Batcher, with_colours: bool) -> None:
        self.batcher = batcher
        self._method, self.network, self._with_colours = method, method.network, with_colours
        self._weights = devices.place(self.network.cast_for_matmuls(backbones), batcher.mesh)
        self._fingerprint = functools.cache(lambda scope: fingerprint(within(scope, backbones)))
        self._record_types: dict[Extras, np.dtype] = {}

    def encode(self, examples: Sequence[Example], encoding: Encoding) -> Iterator[list[ViewFeatures]]:
        """The features of each example's views. Without augmentation there is one: its plain crop.

        An example's `index` seeds its random views, and the run's seed does not.
        """

        def read_views(example: Example) -> list[Row]:
            indices = range(example.index * encoding.count, (example.index + 1) * encoding.count)
            drawn = [encoding.view.drawn(example, np.random.default_rng(index)) for index in indices]
            return [_row(pixels, index, encoding.noisy) for pixels, index in zip(drawn, indices, strict=True)]

        items = enumerate(read_in_order(read_views, examples, encoding.view.size))
        for _, views in self.batcher.map(self._program(encoding.extras), self._weights, items):
            yield cast(list[ViewFeatures], views)

    def recompute(self, batch: Batch, extras: Extras) -> Batch:
        """A training batch with any pixels replaced by the features that found no room in the cache."""
        if "image" not in batch:
            return batch
        rows = [_row(pixels) for pixels in batch.pop("image")]
        return batch | {"features": stack(self.batcher.run(self._program(extras), self._weights, rows))}

    def with_tokens(self, views: Iterable[ViewFeatures]) -> Iterable[ViewFeatures]:
        """Adds the frozen tokens, which features lack if they stop before an inserted block."""
        if not self.network.spec.inserted:
            return views
        items = ((x, [{"features": {"stream": x["stream"]}}]) for x in views)
        outputs = self.batcher.map(with_settings(_frozen_tokens, network=self.network), self._weights, items)
        return (features | {"tokens": np.asarray(tokens)} for features, (tokens,) in outputs)

    def record_type(self, encoding: Encoding) -> np.dtype:
        """The NumPy record that holds one view's features."""
        if encoding.extras not in self._record_types:
            batch = stack([_row(np.zeros((encoding.view.size, encoding.view.size, 3), np.uint8))])
            shapes = jax.eval_shape(self._program(encoding.extras), self._weights, batch)
            fields = [(name, x.dtype, x.shape[1:]) for name, x in shapes.items()]
            self._record_types[encoding.extras] = np.dtype(fields)
        return self._record_types[encoding.extras]

    def keys(self, examples: Sequence[Example], encoding: Encoding) -> list[str]:
        """A name for each example's features, which changes with the weights, the image and its views."""
        network = self.network
        scopes = ["backbone", *(self._method.task.backbones if encoding.extras.digest else ())]
        backbones = (
            [self._fingerprint(scope) for scope in scopes],
            network.spec,
            network.backbone.compute.name,
        )
        colours = crf.CRF.pixels_per_patch if self._with_colours else None
        shared = repr((_VERSION, backbones, colours, network.normalisation, PIL.__version__, encoding))
        keys = []
        for example in examples:
            seed = example.index if encoding.is_drawn or encoding.noisy else None
            reading = type(example.image).__name__, getattr(example.image, "intensity", None)
            own = reading, example.image.digest, encoding.view.crop(example).region, seed
            keys.append(hashlib.sha256(f"{shared}{own}".encode()).hexdigest())
        return keys

    def _program(self, extras: Extras) -> Program[Params, Features]:
        extra_features = self._method.extra_features if extras.digest else None
        return with_settings(
            encode_batch, network=self.network, with_colours=self._with_colours, extra_features=extra_features
        )


def trace_extras(method: Method, params: Params) -> Extras:
    """Finds out, without running them, whether a method has extra features and whether they are random."""
    side = method.network.view.size
    images = jax.ShapeDtypeStruct((1, side, side, 3), np.float32)
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))
    traced = jax.make_jaxpr(method.extra_features)(params, images, keys)
    if not traced.out_avals:
        return Extras()
    program = re.sub(r"0x\w+", "", str(traced)).encode()  # Functions are printed with their addresses.
    digest = hashlib.sha256(b"".join([program, *(np.asarray(x).tobytes() for x in traced.consts)]))
    reads_keys = any(x is traced.jaxpr.invars[-1] for step in traced.eqns for x in step.invars)
    return Extras(digest.hexdigest(), reads_keys)


def encode_batch(
    params: Params,
    batch: Batch,
    *,
    network: Network,
    with_colours: bool,
    extra_features: Callable[[Params, Array, PRNGKeyArray], Features] | None = None,
) -> Features:
    """The program from pixels to their features. A refiner needs them `with_colours`."""
    images = noisy_inputs(network, batch)
    assert not isinstance(images, dict)
    features = network.features(params, images)
    if with_colours:
        features["colours"] = crf_colours(images, network.normalisation, network.spec.grid)
    if extra_features:
        features |= extra_features(params, images, image_keys(random_key(0, "views"), batch["index"]))
    # A stray activation saturates, where infinity would spread NaN through a whole image.
    largest = np.finfo(np.float16).max
    return {
        name: x if network.spec.needs_float32(name) else x.clip(-largest, largest).astype(np.float16)
        for name, x in features.items()
    }


def _frozen_tokens(params: Params, batch: Batch, *, network: Network) -> Array:
    return network.grids(params, network.inputs_of(batch)).frozen


def _row(pixels: np.ndarray, index: int = 0, noisy: bool = False) -> Row:
    return {"image": pixels, "index": np.int32(index), "noisy": np.bool_(noisy), "seed": np.uint32(0)}

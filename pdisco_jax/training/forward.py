"""A model's pass over examples' test views, without gradients, on all devices."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from pdisco_jax import devices, hosts
from pdisco_jax.data.dataset import SPLITS, Example
from pdisco_jax.data.pipeline import Batch, evaluation_batches
from pdisco_jax.data.transforms import UNNORMALISED
from pdisco_jax.devices import BY_IMAGE, REPLICATED
from pdisco_jax.errors import UserError
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Network, Params
from pdisco_jax.metrics.activations import perturbed
from pdisco_jax.training.batching import ahead, default_batch_size, with_progress
from pdisco_jax.training.step import image_keys, random_key


class Readings(NamedTuple):
    predicted: Outputs
    of_true_class: Outputs | None  # where a class has its own parts

    @property
    def scored(self) -> Outputs:
        return self.of_true_class or self.predicted


class Forward:
    """The `published` protocol repeats two faults of PDiscoFormer's code, for comparing with its tables."""

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        batch_size: int | None = None,
        protocol: str = "default",
        seed: int = 0,
    ) -> None:
        if protocol == "published" and not network.head.takes_noise:
            raise UserError("The published protocol is PDiscoFormer's and PDiscoNet's. Leave out --protocol.")
        self.network, self.mesh, self.protocol, self.seed = network, mesh, protocol, seed
        self.batch_size = batch_size or default_batch_size(network.backbone.spec, mesh)
        self.batch_size += -self.batch_size % mesh.size

    def run(
        self,
        params: Params,
        examples: Sequence[Example],
        split: str,
        classifies: bool = True,
        noisy: bool = False,
    ) -> Iterator[tuple[Batch, Readings, Readings | None]]:
        """Each batch's annotations and outputs, and if `noisy` its outputs under stability's noise too."""
        classifies |= self.protocol == "default"  # where logits cost nothing, one program serves both
        program = functools.partial(self.program, params, np.int32(SPLITS.index(split)), classifies)
        for batch in evaluation_batches(examples, self.network.view, batch_size=self.batch_size, noisy=noisy):
            batch = devices.place(batch, self.mesh, BY_IMAGE)
            inputs = {name: batch[name] for name in ("label", "index")}
            clean = {name: batch.pop(name) for name in ("image", "features") if name in batch}
            stirred = batch.pop("noisy", clean)
            yield batch, program(inputs | clean, False), program(inputs | stirred, True) if noisy else None

    def each(
        self, params: Params, examples: Sequence[Example], title: str | None = None
    ) -> Iterator[Readings]:
        """Each example's outputs, as NumPy arrays on every host."""
        bare = [example.without_annotations() for example in examples]
        batches: Any = ahead(
            (batch["valid"], seen) for batch, seen, _ in self.run(params, bare, "test", False)
        )
        for batch in with_progress(batches, title, len(examples), self.batch_size) if title else batches:
            valid, seen = hosts.gather(batch)
            yield from (jax.tree.map(operator.itemgetter(index), seen) for index in np.flatnonzero(valid))

    @functools.cached_property
    def program(self) -> Any:
        def sharded(params: Params, split: Array, classifies: bool, batch: Batch, noisy: Array) -> Readings:
            function = (
                self._default
                if self.protocol == "default"
                else functools.partial(self._published, classifies)
            )
            specs = (REPLICATED, REPLICATED, BY_IMAGE, REPLICATED)
            return devices.per_device(function, self.mesh, specs, BY_IMAGE)(params, split, batch, noisy)

        return devices.jit(sharded, static_argnums=2)

    def _default(self, params: Params, split: Array, batch: Batch, noisy: Array) -> Readings:
        network, inputs = self.network, self.network.inputs_of(batch)
        if not isinstance(inputs, dict):
            keys = image_keys(random_key(self.seed, "views"), batch["index"])
            inputs = perturbed(inputs, network.normalisation, keys, noisy)
        tokens = network.tokens(params, inputs)
        of_true_class = (
            network.read_out(params, tokens, batch["label"]) if network.head.parts_per_class else None
        )
        return Readings(network.read_out(params, tokens), of_true_class)

    def _published(
        self, classifies: bool, params: Params, split: Array, batch: Batch, noisy: Array
    ) -> Readings:
        network = self.network
        keys = image_keys(jax.random.fold_in(random_key(self.seed, "evaluation"), split), batch["index"])
        shape = (network.backbone.spec.grid,) * 2 + (network.head.num_parts + 1,)
        noise = jax.vmap(lambda key: jax.random.gumbel(key, shape))(keys)
        outputs = network(params, UNNORMALISED(batch["image"]), noise)
        if classifies:
            outputs = network(params, network.inputs_of(batch), noise)._replace(maps=outputs.maps)
        return Readings(outputs, None)

"""A model's pass over examples' test views, without gradients, on all devices."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from pdisco_jax.backbones.base import Params, Spec
from pdisco_jax.data.batches import Batch, evaluation_batches
from pdisco_jax.data.dataset import SPLITS, Example
from pdisco_jax.data.views import UNNORMALISED
from pdisco_jax.inference import first_look
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Network
from pdisco_jax.metrics.activations import perturbed
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.devices import BY_IMAGE, REPLICATED
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.rng import image_keys, random_key


class ForwardOutputs(NamedTuple):
    predicted: Outputs
    of_true_class: Outputs | None  # where a class has its own parts

    @property
    def scored(self) -> Outputs:
        return self.of_true_class or self.predicted


def default_batch_size(spec: Spec, mesh: Mesh) -> int:
    """Enough tokens to fill each device, and few enough for the smallest one's memory."""
    tokens = 2**11 if mesh.devices.flat[0].platform == "cpu" else 2**16
    return mesh.size * max(round(tokens / spec.tokens), 1)


class Forward:
    """The `published` protocol repeats two faults of PDiscoFormer's code, for comparing with its tables."""

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        batch_size: int | None = None,
        protocol: str = "default",
        seed: int = 0,
        recompute: Callable[[Batch], Batch] = dict,  # for features that found no room in the cache
    ) -> None:
        if protocol not in ("default", "published"):
            raise UserError(f"The protocol is {protocol!r}. Choose from default, published.")
        if protocol == "published" and not network.head.takes_noise:
            raise UserError("The published protocol is PDiscoFormer's and PDiscoNet's. Leave out --protocol.")
        if protocol == "published" and network.second_look:
            raise UserError(
                "The published protocol has no second look, which this model takes. Leave it out."
            )
        self.network, self.mesh, self.protocol, self.seed = network, mesh, protocol, seed
        self._recompute = recompute
        self.batch_size = batch_size or default_batch_size(network.backbone.spec, mesh)
        self.batch_size += -self.batch_size % mesh.size

    def run(
        self,
        params: Params,
        examples: Sequence[Example],
        split: str,
        logits: bool = True,
        noisy: bool = False,
    ) -> Iterator[tuple[Batch, ForwardOutputs, ForwardOutputs | None]]:
        """Each batch's annotations and outputs, and if `noisy` its outputs under stability's noise too."""
        classifies = logits or self.protocol == "default"  # there, one program serves both
        program = functools.partial(self.program, params, np.int32(SPLITS.index(split)), classifies)

        def run(batch: Batch) -> tuple[Batch, ForwardOutputs, ForwardOutputs | None]:
            batch = devices.place(batch if noisy else self._recompute(batch), self.mesh, BY_IMAGE)
            inputs = {name: batch[name] for name in ("label", "index") if name in batch}
            clean = {name: batch.pop(name) for name in ("image", "features") if name in batch}
            to_perturb = batch.pop("noisy", clean)
            return (
                batch,
                program(inputs | clean, False),
                program(inputs | to_perturb, True) if noisy else None,
            )

        batches = evaluation_batches(examples, self.network.view, batch_size=self.batch_size, noisy=noisy)
        return devices.streamed(run, batches, self.mesh)

    def each(
        self, params: Params, examples: Sequence[Example], title: str | None = None
    ) -> Iterator[ForwardOutputs]:
        """Each example's outputs, as NumPy arrays on every host."""
        bare = [example.without_annotations() for example in examples]
        results = self.run(params, bare, "test", logits=False)
        batches: Any = ((batch["valid"], outputs) for batch, outputs, _ in results)
        for batch in with_progress(batches, title, len(examples), self.batch_size) if title else batches:
            valid, outputs = hosts.gather(batch)
            yield from (jax.tree.map(operator.itemgetter(index), outputs) for index in np.flatnonzero(valid))

    def summaries(self, params: Params, examples: Sequence[Example]) -> Outputs:
        """The examples' logits and summaries alone, stacked. They cost no outline."""
        brief = _Summaries(self.network, self.mesh, self.batch_size, recompute=self._recompute)
        return jax.tree.map(lambda *x: np.stack(x), *(x.predicted for x in brief.each(params, examples)))

    def located(self, params: Params, examples: Sequence[Example]) -> list[Example]:
        """The examples with their objects' regions, if the model takes a second look."""
        if not (self.network.second_look and examples):
            return list(examples)
        tiles, look = first_look.tiled(examples), _FirstLook(self.network, self.mesh, self.batch_size)
        outputs = look.each(params, [tile for photo in tiles for tile in photo], "Locating")
        return first_look.located(examples, tiles, iter([np.asarray(x.predicted.maps) for x in outputs]))

    def of_own_classes(self, examples: Sequence[Example], params: Params) -> Iterator[tuple[Any, Outputs]]:
        """Each example's label, and its outputs for that class."""
        outputs = self.each(params, examples, "Finding patches")
        return ((example.label, x.scored) for example, x in zip(examples, outputs, strict=True))

    @functools.cached_property
    def program(self) -> Any:
        def sharded(
            params: Params, split: Array, classifies: bool, batch: Batch, noisy: Array
        ) -> ForwardOutputs:
            published = functools.partial(self._published, classifies)
            function = self._default if self.protocol == "default" else published
            specs = (REPLICATED, REPLICATED, BY_IMAGE, REPLICATED)
            return devices.per_device(function, self.mesh, specs, BY_IMAGE)(params, split, batch, noisy)

        return devices.jit(sharded, static_argnums=2)

    def _default(self, params: Params, split: Array, batch: Batch, noisy: Array) -> ForwardOutputs:
        network, inputs = self.network, self.network.inputs_of(batch)
        if not isinstance(inputs, dict):
            keys = image_keys(random_key(self.seed, "views"), batch["index"])
            inputs = perturbed(inputs, network.normalisation, keys, noisy)
        tokens = (grids := network.grids(params, inputs)).tokens
        by_class = network.head.parts_per_class and "label" in batch
        of_true_class = network.apply_head(params, tokens, batch["label"]) if by_class else None
        return ForwardOutputs(
            network.finished(params, inputs, grids, network.apply_head(params, tokens)), of_true_class
        )

    def _published(
        self, classifies: bool, params: Params, split: Array, batch: Batch, noisy: Array
    ) -> ForwardOutputs:
        network = self.network
        keys = image_keys(jax.random.fold_in(random_key(self.seed, "evaluation"), split), batch["index"])
        shape = (network.backbone.spec.grid,) * 2 + (network.head.num_parts + 1,)
        noise = jax.vmap(lambda key: jax.random.gumbel(key, shape))(keys)
        outputs = network(params, UNNORMALISED(batch["image"]), noise)
        if classifies:
            outputs = network(params, network.inputs_of(batch), noise)._replace(maps=outputs.maps)
        return ForwardOutputs(outputs, None)


class _FirstLook(Forward):
    def _default(self, params: Params, split: Array, batch: Batch, noisy: Array) -> ForwardOutputs:
        return ForwardOutputs(Outputs(self.network.first_look(params, batch["image"]), None), None)  # type: ignore[arg-type]


class _Summaries(Forward):
    def _default(self, *inputs: Any) -> ForwardOutputs:
        outputs = super()._default(*inputs).predicted
        return ForwardOutputs(Outputs(None, None, logits=outputs.logits, summary=outputs.summary), None)  # type: ignore[arg-type]

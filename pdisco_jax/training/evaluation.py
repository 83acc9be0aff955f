"""Runs a model over a split, once, and gathers every metric that the annotations allow."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from pdisco_jax import devices, hosts
from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.pipeline import Batch, evaluation_batches
from pdisco_jax.data.transforms import UNNORMALISED, Normalisation
from pdisco_jax.devices import BY_IMAGE, REPLICATED
from pdisco_jax.methods.base import Network, Outputs, Params, inputs_of
from pdisco_jax.metrics.agreement import Agreement
from pdisco_jax.metrics.classification import Accuracy
from pdisco_jax.metrics.entropy import MapEntropy
from pdisco_jax.metrics.foreground import ForegroundIoU
from pdisco_jax.metrics.keypoints import Landmarks
from pdisco_jax.metrics.state import State, total
from pdisco_jax.training.inference import ahead, default_batch_size, with_progress
from pdisco_jax.training.step import random_key

Watch = Callable[[Outputs], None]


class Evaluator:
    """The `published` protocol repeats two faults of the authors' code, for comparing with their tables."""

    def __init__(
        self,
        network: Network,
        normalisation: Normalisation,
        mesh: Mesh,
        batch_size: int | None = None,
        protocol: str = "default",
        seed: int = 0,
    ) -> None:
        self._network, self._normalisation, self._mesh = network, normalisation, mesh
        self._protocol, self._seed, self._size = protocol, seed, network.backbone.spec.image_size
        self._batch_size = batch_size or default_batch_size(network.backbone.spec, mesh)
        self._batch_size += -self._batch_size % mesh.size
        self._measure = jax.jit(
            _measure, static_argnums=(2, 3), out_shardings=NamedSharding(mesh, REPLICATED)
        )

    def evaluate(
        self, params: Params, dataset: Dataset, split: str, watch: Watch | None = None
    ) -> dict[str, Any]:
        """`watch` is shown each batch's outputs, in order."""
        states = self._gather(params, dataset, split, watch=watch)
        landmarks = states.pop("landmarks", None)
        scores: dict[str, Any] = {name: x for state in states.values() for name, x in state.compute().items()}
        if landmarks is not None and dataset.train:
            scores |= landmarks.error(landmarks if split == "train" else self._landmarks(params, dataset))
        return scores | {
            "images": len(dataset.split(split)),
            "protocol": self._protocol,
            **({"seed": self._seed} if self._protocol == "published" else {}),
            "split": split,
            "image_size": self._size,
            "enlargement": self._network.head.enlargement,
            "precision": self._network.backbone.compute.precision,
        }

    def maps(self, params: Params, examples: Sequence[Example]) -> np.ndarray:
        """The maps of a few examples' test views."""
        batches = [
            hosts.gather(outputs.maps) for _, outputs in self._run(params, examples, "test", classifies=False)
        ]
        return np.concatenate(batches)[: len(examples)]

    @functools.cached_property
    def forward(self) -> Any:
        """From parameters, a batch, its split's number and whether logits are needed, to `Outputs`."""

        def sharded(params: Params, batch: Batch, split: Array, classifies: bool) -> Outputs:
            function = functools.partial(self._outputs, classifies=classifies)
            specs = (REPLICATED, BY_IMAGE, REPLICATED)
            return devices.per_device(function, self._mesh, specs, BY_IMAGE)(params, batch, split)

        return jax.jit(sharded, static_argnums=3)

    def _outputs(self, params: Params, batch: Batch, split: Array, classifies: bool) -> Outputs:
        network = self._network
        if self._protocol == "default":
            return network(params, inputs_of(batch, self._normalisation))
        # Noise belongs to an image's place in its split, so it is the same for any batches and devices.
        key = jax.random.fold_in(random_key(self._seed, "evaluation"), split)
        shape = (network.backbone.spec.grid,) * 2 + (network.head.num_parts + 1,)
        noise = jax.vmap(lambda index: jax.random.gumbel(jax.random.fold_in(key, index), shape))(
            batch["index"]
        )
        parts = network(params, UNNORMALISED(batch["image"]), noise)
        if not classifies:
            return parts
        return network(params, self._normalisation(batch["image"]), noise)._replace(maps=parts.maps)

    def _run(
        self, params: Params, examples: Sequence[Example], split: str, classifies: bool
    ) -> Iterator[tuple[Batch, Outputs]]:
        classifies |= self._protocol == "default"  # where logits cost nothing, one program serves both
        for batch in evaluation_batches(examples, size=self._size, batch_size=self._batch_size):
            batch = devices.place(batch, self._mesh, BY_IMAGE)
            inputs = {name: batch.pop(name) for name in ("image", "tokens", "index") if name in batch}
            yield batch, self.forward(params, inputs, np.int32(SPLITS.index(split)), classifies)

    def _gather(
        self,
        params: Params,
        dataset: Dataset,
        split: str,
        classifies: bool = True,
        watch: Watch | None = None,
    ) -> dict[str, Any]:
        examples = dataset.split(split)
        results = (
            (outputs, self._measure(outputs, batch, self._size, dataset.num_part_labels))
            for batch, outputs in self._run(params, examples, split, classifies)
        )

        def watched() -> Iterator[dict[str, State]]:
            for outputs, states in ahead(results):
                if watch:
                    watch(hosts.gather(outputs))
                yield states

        return total(with_progress(watched(), f"Scoring {split}", len(examples), self._batch_size))

    def _landmarks(self, params: Params, dataset: Dataset) -> Landmarks:
        """The training images' centroids and keypoints, which the keypoint error is fitted on."""
        bare = [dataclasses.replace(example, foreground=None, part_labels=None) for example in dataset.train]
        dataset = dataclasses.replace(dataset, train=bare)
        return self._gather(params, dataset, "train", classifies=False)["landmarks"]


def _measure(outputs: Outputs, batch: Batch, size: int, num_part_labels: int) -> dict[str, State]:
    maps, valid = outputs.maps, batch["valid"]
    states = {
        "accuracy": Accuracy.of(outputs.logits, batch["label"], valid),
        "entropy": MapEntropy.of(maps, valid),
    }
    if "keypoints" in batch:
        states["agreement"] = Agreement.at_keypoints(maps, batch["keypoints"], size, valid)
        states["landmarks"] = Landmarks.of(maps, batch["keypoints"], batch["box"], size, valid)
    if "part_labels" in batch:
        states["agreement"] = Agreement.on_masks(maps, batch["part_labels"], num_part_labels, valid)
    if "foreground" in batch:
        states["foreground"] = ForegroundIoU.of(maps, batch["foreground"], valid)
    return states

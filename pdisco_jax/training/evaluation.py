"""Runs a model over a split, once, and gathers every metric that the annotations allow."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array
from tqdm import tqdm

from pdisco_jax import devices
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.pipeline import Batch, evaluation_batches
from pdisco_jax.data.transforms import Normalisation
from pdisco_jax.devices import BY_IMAGE, REPLICATED
from pdisco_jax.methods.base import Network, Outputs, Params
from pdisco_jax.metrics.agreement import Agreement
from pdisco_jax.metrics.classification import Accuracy
from pdisco_jax.metrics.entropy import MapEntropy
from pdisco_jax.metrics.keypoints import Landmarks
from pdisco_jax.metrics.state import State, total


class Evaluator:
    def __init__(self, network: Network, normalisation: Normalisation, mesh: Mesh, batch_size: int) -> None:
        self._mesh, self._batch_size, self._size = mesh, batch_size, network.backbone.spec.image_size

        def forward(params: Params, pixels: Array) -> Outputs:
            return network(params, normalisation(pixels))

        self.forward = jax.jit(devices.per_device(forward, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE))
        self._measure = jax.jit(_measure, out_shardings=NamedSharding(mesh, REPLICATED))

    def evaluate(self, params: Params, dataset: Dataset, split: str = "test") -> dict[str, Any]:
        examples = dataset.split(split)
        states = self._gather(params, examples, split)
        landmarks = states.pop("landmarks", None)
        scores: dict[str, Any] = {name: x for state in states.values() for name, x in state.compute().items()}
        if landmarks is not None and dataset.train:
            scores |= landmarks.error(self._gather(params, dataset.train, "train")["landmarks"])
        return scores | {"images": len(examples), "protocol": "default"}

    def maps(self, params: Params, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        """The test views of a few examples, and their maps."""
        pairs = [(batch["image"], outputs.maps) for batch, outputs in self._run(params, examples)]
        images, maps = (np.concatenate(arrays)[: len(examples)] for arrays in zip(*pairs, strict=True))
        return images, maps

    def _run(self, params: Params, examples: Sequence[Example]) -> Iterator[tuple[Batch, Outputs]]:
        for batch in evaluation_batches(examples, size=self._size, batch_size=self._batch_size):
            batch = devices.place(batch, self._mesh, BY_IMAGE)
            yield batch, self.forward(params, batch["image"])

    def _gather(self, params: Params, examples: Sequence[Example], title: str) -> dict[str, Any]:
        states = (self._measure(outputs, batch) for batch, outputs in self._run(params, examples))
        batches = -(-len(examples) // self._batch_size)
        return total(
            tqdm(_ahead(states), f"Scoring {title}", batches, unit="batch", leave=False, disable=None)
        )


def _measure(outputs: Outputs, batch: Batch) -> dict[str, State]:
    maps, valid, size = outputs.maps, batch["valid"], batch["image"].shape[1]
    states = {
        "accuracy": Accuracy.of(outputs.logits, batch["label"], valid),
        "entropy": MapEntropy.of(maps, valid),
    }
    if "keypoints" in batch:
        states["agreement"] = Agreement.at_keypoints(maps, batch["keypoints"], size, valid)
        states["landmarks"] = Landmarks.of(maps, batch["keypoints"], batch["box"], size, valid)
    return states


def _ahead(results: Iterable[Any], depth: int = 2) -> Iterator[Any]:
    """Starts later results before handing over each one, so that the devices always have work."""
    queued: collections.deque[Any] = collections.deque()
    for result in results:
        queued.append(result)
        if len(queued) > depth:
            yield queued.popleft()
    yield from queued

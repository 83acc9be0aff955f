"""Gathers every metric that a split's annotations allow."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array

from pdisco_jax import hosts
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.pipeline import Batch
from pdisco_jax.devices import REPLICATED
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Params
from pdisco_jax.metrics.activations import (
    Comprehensiveness,
    Consistency,
    Distinctiveness,
    Stability,
    keypoints_hit,
)
from pdisco_jax.metrics.agreement import Agreement
from pdisco_jax.metrics.classification import Accuracy, ConceptAccuracy
from pdisco_jax.metrics.entropy import MapEntropy
from pdisco_jax.metrics.foreground import ForegroundIoU
from pdisco_jax.metrics.keypoints import Landmarks
from pdisco_jax.metrics.state import State, total
from pdisco_jax.training.batching import ahead, with_progress
from pdisco_jax.training.forward import Forward, Readings

log = logging.getLogger(__name__)

Watch = Callable[[Outputs], None]

_NEEDS = {
    "keypoints": ("nmi", "ari", "keypoint_error", "consistency", "stability"),
    "masks": ("foreground_iou", "background_iou", "comprehensiveness"),
}


class Evaluator:
    def __init__(self, forward: Forward, dataset: Dataset) -> None:
        self.forward, self._network, self.dataset = forward, forward.network, dataset
        self._concepts = dataset.concept_table(self._network.head.concepts)
        replicated = NamedSharding(forward.mesh, REPLICATED)
        self._measure = jax.jit(self._states, out_shardings=replicated)
        self._locate = jax.jit(self._landmarks, out_shardings=replicated)

    def evaluate(
        self, params: Params, split: str, watch: Watch | None = None, brief: bool = False
    ) -> dict[str, Any]:
        """`watch` is shown each batch's outputs, in order. `brief` leaves out what needs further passes."""
        forward, examples = self.forward, self.dataset.split(split)
        noisy = needs_noise(examples) and forward.protocol == "default" and not brief
        results = (
            (seen.predicted, self._measure(seen, stirred, batch))
            for batch, seen, stirred in forward.run(params, examples, split, noisy=noisy)
        )

        def watched() -> Iterator[dict[str, State]]:
            for outputs, states in ahead(results):
                if watch:
                    watch(hosts.gather(outputs))
                yield states

        states = total(with_progress(watched(), f"Scoring {split}", len(examples), forward.batch_size))
        landmarks = states.pop("landmarks", None)
        scores: dict[str, Any] = {name: x for state in states.values() for name, x in state.compute().items()}
        if landmarks is not None and self.dataset.train and not brief:
            scores |= landmarks.error(landmarks if split == "train" else self._training_landmarks(params))
        if not brief:
            _say_what_is_missing(examples[0], scores)
        return scores | {
            "images": len(examples),
            "protocol": forward.protocol,
            **({"seed": forward.seed} if forward.protocol == "published" or noisy else {}),
            "split": split,
            "image_size": self._network.view.size,
            "framing": self._network.framing,
            "enlargement": self._network.head.enlargement,
            "precision": self._network.backbone.compute.precision,
        }

    def _training_landmarks(self, params: Params) -> Landmarks:
        """What the keypoint error is fitted on."""
        examples = [example.without_annotations(keep_keypoints=True) for example in self.dataset.train]
        batches = self.forward.run(params, examples, "train", classifies=False)
        states = ahead(self._locate(seen.predicted, batch) for batch, seen, _ in batches)
        return total(with_progress(states, "Scoring train", len(examples), self.forward.batch_size))[
            "landmarks"
        ]

    def _landmarks(self, outputs: Outputs, batch: Batch) -> dict[str, State]:
        size = self._network.view.size
        return {
            "landmarks": Landmarks.of(outputs.maps, batch["keypoints"], batch["box"], size, batch["valid"])
        }

    def _states(self, seen: Readings, noisy: Readings | None, batch: Batch) -> dict[str, State]:
        """Only the four scores of activations are told the true class, as their definition asks."""
        outputs, maps, labels, valid = seen.predicted, seen.predicted.maps, batch["label"], batch["valid"]
        states: dict[str, State] = {}
        if self._network.head.classifies:
            states["accuracy"] = Accuracy.of(outputs.logits, labels, valid)
        if self._concepts is not None and outputs.concepts is not None:
            states["concepts"] = ConceptAccuracy.of(
                outputs.concepts, jnp.asarray(self._concepts)[labels], valid
            )
        states["entropy"] = MapEntropy.of(maps, valid)
        if "keypoints" in batch:
            states["agreement"] = Agreement.at_keypoints(
                maps, batch["keypoints"], self._network.view.size, valid
            )
            states |= self._landmarks(outputs, batch)
        if "part_labels" in batch:
            states["agreement"] = Agreement.on_masks(
                maps, batch["part_labels"], self.dataset.num_part_labels, valid
            )
        if "foreground" in batch:
            states["foreground"] = ForegroundIoU.of(maps, batch["foreground"], valid)
        return states | (
            self._activation_states(seen, noisy, batch) if self.forward.protocol == "default" else {}
        )

    def _activation_states(self, seen: Readings, noisy: Readings | None, batch: Batch) -> dict[str, State]:
        activations, valid = self._activations(seen), batch["valid"]
        states: dict[str, State] = {}
        if "keypoints" in batch:
            hit = functools.partial(keypoints_hit, keypoints=batch["keypoints"], size=self._network.view.size)
            is_class = (
                jax.nn.one_hot(batch["label"], self._network.head.num_classes, dtype=bool) & valid[:, None]
            )
            states["consistency"] = Consistency.of(hits := hit(activations), batch["keypoints"], is_class)
            if noisy:
                states["stability"] = Stability.of(hits, hit(self._activations(noisy)), is_class)
        if self._network.head.num_parts > 1:
            states["distinctiveness"] = Distinctiveness.of(activations, valid)
        if "foreground" in batch:
            states["comprehensiveness"] = Comprehensiveness.of(activations, batch["foreground"], valid)
        return states

    def _activations(self, seen: Readings) -> Array:
        """A head with no activations of its own gives its parts' maps, averaged over each token's cell."""
        if (outputs := seen.scored).activations is not None:
            return outputs.activations
        grid, times = self._network.backbone.spec.grid, self._network.head.enlargement
        return (
            outputs.maps[..., :-1]
            .reshape(-1, grid, times, grid, times, self._network.head.num_parts)
            .mean(axis=(2, 4))
        )


def needs_noise(examples: Sequence[Example]) -> bool:
    """Stability is told by keypoints."""
    return bool(examples) and examples[0].keypoints is not None


def _say_what_is_missing(example: Example, scores: dict[str, Any]) -> None:
    for kind, annotation in (("keypoints", example.keypoints), ("masks", example.foreground)):
        if annotation is None and (missing := [name for name in _NEEDS[kind] if name not in scores]):
            log.info("Not scored, since the data has no %s: %s.", kind, ", ".join(missing))

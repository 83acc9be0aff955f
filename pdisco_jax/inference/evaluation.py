"""Gathers every metric that a split's annotations allow."""

import collections
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.batches import Batch
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.images.files import THREADS
from pdisco_jax.inference.forward import Forward, ForwardOutputs
from pdisco_jax.inference.predictor import PhotoOutputs, Predictor
from pdisco_jax.masks.pixels import label_pixels
from pdisco_jax.masks.regions import Crop, pasted
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import by_patch
from pdisco_jax.metrics import activations as peaks
from pdisco_jax.metrics.agreement import Agreement, ForegroundIoU
from pdisco_jax.metrics.classification import Accuracy, ConceptAccuracy
from pdisco_jax.metrics.entropy import MapEntropy
from pdisco_jax.metrics.keypoints import Landmarks
from pdisco_jax.metrics.photo_masks import PhotoMasks
from pdisco_jax.metrics.state import GROUPS, Scores, State, jackknife, total
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.devices import REPLICATED, one_blas_thread
from pdisco_jax.runtime.progress import in_threads, prefetch, progress_bar, with_progress

log = logging.getLogger(__name__)

Watch = Callable[[Outputs], None]

_NEEDS = {
    "keypoints": ("nmi", "ari", "keypoint_error", "consistency", "stability"),
    "boxes": ("keypoint_error",),
    "masks": ("foreground_iou", "background_iou", "comprehensiveness"),
}


class Evaluator:
    def __init__(self, forward: Forward, dataset: Dataset) -> None:
        self.forward, self._network, self.dataset = forward, forward.network, dataset
        self._concepts = dataset.concept_table(self._network.head.concepts)
        replicated = NamedSharding(forward.mesh, REPLICATED)
        self.errors: Scores = {}  # the standard errors of the scores so far, where they have one
        self._measure = jax.jit(self._grouped_states, out_shardings=replicated)
        self._locate = jax.jit(
            lambda x, batch: self._landmarks(self._in_frame(x, batch), batch), out_shardings=replicated
        )

    @one_blas_thread
    def evaluate(
        self, params: Params, split: str, watch: Watch | None = None, model: Predictor | None = None
    ) -> dict[str, Any]:
        """`watch` is shown each batch's outputs, in order. With no `model`, what costs more is left out."""
        forward, examples = self.forward, self.dataset.split(split)
        noisy = needs_noise(examples) and forward.protocol == "default" and model is not None
        batches = forward.run(params, examples, split, noisy=noisy)
        results = prefetch((x.predicted, self._measure(x, other, batch)) for batch, x, other in batches)
        states: dict[str, Any] = {}

        def each_photo() -> Iterator[Outputs]:
            for outputs, own in with_progress(results, f"Scoring {split}", len(examples), forward.batch_size):
                states.update(total([states, own]))
                outputs = hosts.gather(outputs) if watch or model else outputs
                if watch:
                    watch(outputs)
                yield from map(outputs.of_image, range(forward.batch_size if model else 0))

        photos = each_photo()
        of_masks = self._whole_photos(model, examples, photos) if model else {}
        collections.deque(photos, maxlen=0)  # finishes the pass
        landmarks, training = states.pop("landmarks", None), None
        if landmarks is not None and self.dataset.train and model:
            training = landmarks if split == "train" else self._training_landmarks(params)

        def without(group: int) -> Scores:
            rest = jax.tree.map(lambda x: x[np.arange(GROUPS) != group].sum(axis=0), states)
            scores = {name: x for state in rest.values() for name, x in state.compute().items()}
            if landmarks is None or training is None:
                return scores
            is_kept = np.arange(len(landmarks.visible)) % GROUPS != group
            return scores | landmarks.replace(visible=landmarks.visible * is_kept[:, None]).error(training)

        scores: dict[str, Any] = of_masks | without(-1)
        if model:
            self.errors |= jackknife(without, len(examples))
            _say_what_is_missing(examples[0], scores)
        return scores | {
            "images": len(examples),
            "protocol": forward.protocol,
            **({"seed": forward.seed} if forward.protocol == "published" or noisy else {}),
            "split": split,
            "image_size": self._network.view.size,
            "framing": self._network.framing,
            "second_look": self._network.second_look,
            "enlargement": self._network.head.enlargement,
            "precision": self._network.backbone.compute.name,
        }

    def _training_landmarks(self, params: Params) -> Landmarks:
        """The training split's centroids and keypoints, which the keypoint error is fitted on."""
        examples = [example.without_annotations(keep_keypoints=True) for example in self.dataset.train]
        results = self.forward.run(params, examples, "train", logits=False)
        states = prefetch(self._locate(clean.predicted, batch) for batch, clean, _ in results)
        batches = with_progress(states, "Scoring train", len(examples), self.forward.batch_size)
        return total(batches)["landmarks"]

    def _in_frame(self, outputs: Outputs, batch: Batch) -> Outputs:
        """The outputs of a second look, pasted into the frame that the annotations are in."""
        if "region" not in batch:
            return outputs
        paste = functools.partial(pasted, boxes=batch["region"], size=self._network.view.size)
        parts, activations = paste(outputs.maps[..., :-1]), outputs.activations
        if activations is not None:
            activations = self._by_patch(paste(activations - activations.min(axis=(1, 2), keepdims=True)))
        maps = jnp.concatenate([parts, jnp.maximum(1 - parts.sum(axis=-1, keepdims=True), 0)], axis=-1)
        return outputs._replace(maps=maps, activations=activations)

    def _landmarks(self, outputs: Outputs, batch: Batch) -> dict[str, State]:
        keypoints, size = batch["keypoints"], self._network.view.size
        return {"landmarks": Landmarks.of(outputs.maps, keypoints, batch["box"], size, batch["valid"])}

    def _grouped_states(
        self, clean: ForwardOutputs, noisy: ForwardOutputs | None, batch: Batch
    ) -> dict[str, State]:
        """States that add up, with a leading axis for the groups that the images are dealt into."""
        valid = batch["valid"] & (batch["index"] % GROUPS == jnp.arange(GROUPS)[:, None])
        states = jax.vmap(lambda own: self._states(clean, noisy, batch | {"valid": own}))(valid)
        return states | (
            self._landmarks(self._in_frame(clean.predicted, batch), batch) if "box" in batch else {}
        )

    def _states(self, clean: ForwardOutputs, noisy: ForwardOutputs | None, batch: Batch) -> dict[str, State]:
        """Only the four scores of activations are told the true class, as their definition asks."""
        outputs, labels, valid = self._in_frame(clean.predicted, batch), batch.get("label"), batch["valid"]
        size, parts = (self._network.view.size,) * 2, self._network.num_parts
        found = label_pixels(outputs.maps, size)
        states: dict[str, State] = {}
        if labels is not None and outputs.logits is not None:
            states["accuracy"] = Accuracy.of(outputs.logits, labels, valid)
        if labels is not None and self._concepts is not None and outputs.concepts is not None:
            present = jnp.asarray(self._concepts)[labels]
            states["concepts"] = ConceptAccuracy.of(outputs.concepts, present, valid)
        states["entropy"] = MapEntropy.of(outputs.maps, valid)
        if "keypoints" in batch:
            states["agreement"] = Agreement.at_keypoints(found, batch["keypoints"], parts, valid)
        if "part_labels" in batch:
            categories = self.dataset.num_part_labels
            states["agreement"] = Agreement.on_masks(found, batch["part_labels"], parts, categories, valid)
        if "foreground" in batch:  # The authors align the corners for this score alone.
            aligned = label_pixels(outputs.maps, size, align_corners=True)
            states["foreground"] = ForegroundIoU.of(aligned, batch["foreground"], valid)
        if self.forward.protocol == "default":
            states |= self._activation_states(clean, noisy, batch)
        return states

    def _activation_states(
        self, clean: ForwardOutputs, noisy: ForwardOutputs | None, batch: Batch
    ) -> dict[str, State]:
        activations, valid = self._activations(clean, batch), batch["valid"]
        states: dict[str, State] = {}
        if "keypoints" in batch:
            hit = functools.partial(
                peaks.keypoints_hit, keypoints=batch["keypoints"], size=self._network.view.size
            )
            labels, classes = batch.get("label", 0), len(self.dataset.class_names) or 1
            is_class = jax.nn.one_hot(labels, classes, dtype=bool) & valid[:, None]
            states["consistency"] = peaks.Consistency.of(
                hits := hit(activations), batch["keypoints"], is_class
            )
            if noisy:
                states["stability"] = peaks.Stability.of(hits, hit(self._activations(noisy, batch)), is_class)
        if self._network.num_parts > 1:
            states["distinctiveness"] = peaks.Distinctiveness.of(activations, valid)
        if "foreground" in batch:
            states["comprehensiveness"] = peaks.Comprehensiveness.of(activations, batch["foreground"], valid)
        return states

    def _activations(self, outputs: ForwardOutputs, batch: Batch) -> Array:
        """The true class's activations, or with a head that has none, its parts' maps."""
        scored = self._in_frame(outputs.scored, batch)
        return self._by_patch(scored.maps[..., :-1]) if scored.activations is None else scored.activations

    def _by_patch(self, values: Array) -> Array:
        return by_patch(values, self._network.backbone.spec.grid)

    def _whole_photos(
        self, model: Predictor, examples: Sequence[Example], outputs: Iterator[Outputs]
    ) -> dict[str, Any]:
        """The scores of the masks that `predict` gives, for the examples that have the user's own."""
        if not (masked := [example for example in examples if example.mask]):
            return {}
        results: Any = (own for example, own in zip(examples, outputs, strict=False) if example.mask)
        if not self._network.second_look:  # Its masks need windows beside the test view.
            photos = model.outputs([example.image for example in masked], whole=True)
            results = progress_bar(photos, "Scoring masks", len(masked), "photo", leave=False)

        def masks(pair: tuple[Any, Any]) -> tuple[str, np.ndarray, np.ndarray]:
            example, result = pair
            if example.region:
                crop = Crop.of(example.image, self._network.view.size, example.region)
                result = PhotoOutputs(crop, result.maps[None], result)
            return example.name, np.asarray(result.mask()), example.mask()

        compared = PhotoMasks(in_threads(masks, zip(masked, results, strict=True), THREADS))
        self.errors |= compared.errors()
        return compared.compute() | {"masks": len(masked)}


def needs_noise(examples: Sequence[Example]) -> bool:
    """Whether stability, which takes a pass under noise, can be scored: it needs keypoints."""
    return bool(examples) and examples[0].keypoints is not None


def _say_what_is_missing(example: Example, scores: dict[str, Any]) -> None:
    boxes = example.box if example.keypoints is not None else "not needed"
    for kind, given in zip(_NEEDS, (example.keypoints, boxes, example.foreground), strict=True):
        if given is None and not example.mask and (missing := [x for x in _NEEDS[kind] if x not in scores]):
            log.info("Not scored, since the data has no %s: %s.", kind, ", ".join(missing))

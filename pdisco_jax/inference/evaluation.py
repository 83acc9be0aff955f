"""Gathers every score that a split's annotations allow."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS
from pdisco_jax.inference.measuring import find_landmarks, landmarks_row, measure_photos, measuring_row
from pdisco_jax.methods.head import Outputs
from pdisco_jax.metrics.keypoints import Landmarks
from pdisco_jax.metrics.photo_masks import PhotoMasks
from pdisco_jax.metrics.state import GROUPS, Metrics, Scores, State, add_states, jackknife
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.dataset_passes import locate, results_of
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.batching import Program, with_settings
from pdisco_jax.runtime.devices import one_blas_thread
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.threads import in_threads

log = logging.getLogger(__name__)

# Takes note of each result as it passes.
Observer = Callable[[Iterable[PhotoResult]], Iterator[PhotoResult]]


class Evaluation(NamedTuple):
    metrics: Metrics
    errors: Scores  # the standard errors of the scores that have one
    predicted: list[int]  # each photo's class, if the model classifies


class Evaluator:
    """Scores one model on the splits of one data set.

    The `published` protocol repeats two faults of PDiscoFormer's code, for comparing with its tables.
    `seed` is that of its noise, and of stability's.
    """

    def __init__(self, runner: Runner, dataset: Dataset, protocol: str = "default", seed: int = 0) -> None:
        model, network = runner.model, runner.model.network
        if protocol not in ("default", "published"):
            raise UserError(f"The protocol is {protocol!r}. Choose from default, published.")
        if protocol == "published" and not network.head.takes_noise:
            raise UserError("The published protocol is PDiscoFormer's and PDiscoNet's. Leave out --protocol.")
        if protocol == "published" and model.localizer:
            raise UserError(
                "The published protocol has no second look, which this model takes. Leave it out."
            )
        self.runner, self.dataset = runner, dataset
        self._protocol, self._seed, self._view = protocol, seed, network.view
        self._shapes = runner.weights.replace(params={})  # all that the measuring programs read of the model
        self._training_landmarks: dict[int, Landmarks] = {}  # by the `id` of the image

    @one_blas_thread
    def evaluate(self, split: str, observer: Observer | None = None, brief: bool = False) -> Evaluation:
        """Scores a split.

        Args:
          split: its name.
          observer: sees each result, in order, with maps that cover the whole photo.
          brief: leaves out what needs another pass or the photos' full size, and the standard errors.
        """
        examples = locate(self.runner, self.dataset.split(split))
        title, program = f"Scoring {split}", self._program(split)
        has_masks = not brief and any(example.mask for example in examples)
        # `predict` knows no annotated box, and has no published protocol.
        is_boxed = self._view.framing == "box" and any(x.box is not None and not x.region for x in examples)
        masks_need_own_pass = is_boxed or self._protocol == "published"

        whole = observer is not None or (has_masks and not masks_need_own_pass)
        results = results_of(self.runner, examples, title, whole=whole, seed=self._seed, program=program)
        if observer:
            results = observer(results)
        true_masks = PhotoMasks()
        if has_masks and masks_need_own_pass:
            unboxed = [dataclasses.replace(example, box=None) for example in examples if example.mask]
            for _ in _compare_masks(
                results_of(self.runner, unboxed, "Scoring masks", whole=True), true_masks
            ):
                pass
        elif has_masks:
            results = _compare_masks(results, true_masks)

        scores_stability = not brief and self._protocol == "default" and examples[0].keypoints is not None
        under_noise: Iterable[PhotoResult | None] = itertools.repeat(None, len(examples))
        if scores_stability:
            under_noise = results_of(
                self.runner, examples, f"{title} under noise", noisy=True, seed=self._seed
            )
        groups, landmarks, predicted = self._measure_all(zip(results, under_noise, strict=True))

        training = None
        if landmarks and self.dataset.train and not brief:
            training = landmarks if split == "train" else self._all_training_landmarks()
        scores_without = functools.partial(_scores_without, groups, landmarks, training)
        metrics: Metrics = {}
        errors: Scores = {}
        if has_masks:
            metrics |= true_masks.compute() | {"masks": len(true_masks)}
            errors |= true_masks.errors()
        metrics |= scores_without(-1)
        if not brief:
            errors |= jackknife(scores_without, len(examples))
            _say_what_is_missing(examples[0], metrics)
        used_seed = scores_stability or self._protocol == "published"
        return Evaluation(metrics | self._conditions(split, len(examples), used_seed), errors, predicted)

    def note_training_landmarks(self, results: Iterable[PhotoResult]) -> Iterator[PhotoResult]:
        """An `Observer` of training photos, so that fitting the keypoint error need not run them again."""
        first = self.dataset.train[0]
        if first.keypoints is None or first.box is None:
            yield from results
            return
        rows = ((result, [landmarks_row(result, self._view)]) for result in results)
        for result, (landmarks,) in self.runner.batcher.map(find_landmarks, self._shapes, rows):
            self._training_landmarks[id(result.example.image)] = landmarks
            yield result

    def _all_training_landmarks(self) -> Landmarks:
        rest = [
            example for example in self.dataset.train if id(example.image) not in self._training_landmarks
        ]
        program = self._program("train", classifies=False)
        results = results_of(self.runner, rest, "Scoring train", seed=self._seed, program=program)
        for _ in self.note_training_landmarks(results):
            pass
        return _stack([self._training_landmarks[id(example.image)] for example in self.dataset.train])

    def _measure_all(
        self, pairs: Iterable[tuple[PhotoResult, PhotoResult | None]]
    ) -> tuple[list[dict[str, State]], Landmarks | None, list[int]]:
        """The summed states of each group of photos, every photo's landmarks, and its predicted class."""
        concepts = self.dataset.concept_table(self.runner.model.network.head.concepts)
        rows = in_threads(
            lambda x: (x[0].main.outputs.logits, [measuring_row(*x, self._view, concepts)]), pairs, THREADS
        )
        program = with_settings(
            measure_photos,
            num_classes=len(self.dataset.class_names),
            num_part_labels=self.dataset.num_part_labels,
            scores_activations=self._protocol == "default",
        )
        groups: list[dict[str, State]] = [{} for _ in range(GROUPS)]
        landmarks, predicted = [], []
        for index, (logits, (measured,)) in enumerate(self.runner.batcher.map(program, self._shapes, rows)):
            states, own_landmarks = measured
            if own_landmarks:
                landmarks.append(own_landmarks)
            if logits is not None:
                predicted.append(int(logits.argmax()))
            add_states(groups[index % GROUPS], states)
        return groups, _stack(landmarks) if landmarks else None, predicted

    def _program(self, split: str, classifies: bool = True) -> Program[PartModel, Outputs]:
        if self._protocol == "published":
            return with_settings(
                programs.segment_as_published, split=SPLITS.index(split), classifies=classifies
            )
        return programs.segment

    def _conditions(self, split: str, images: int, used_seed: bool) -> Metrics:
        """What the scores were measured on, and how."""
        network = self.runner.model.network
        return {
            "images": images,
            "protocol": self._protocol,
            **({"seed": self._seed} if used_seed else {}),
            "split": split,
            "image_size": network.view.size,
            "framing": network.framing,
            "second_look": self.runner.model.localizer is not None,
            "enlargement": network.head.enlargement,
            "precision": network.backbone.compute.name,
        }


def _compare_masks(results: Iterable[PhotoResult], true_masks: PhotoMasks) -> Iterator[PhotoResult]:
    """Passes the results on, and adds the mask that `predict` would write for each photo with a true one."""

    def draw(result: PhotoResult) -> tuple[PhotoResult, tuple[np.ndarray, np.ndarray] | None]:
        example = result.example
        if not example.mask:
            return result, None
        with DECODED_PIXELS.reserve(int(np.prod(example.image.size()))):
            return result, (np.asarray(result.mask(example.image.decode())), example.mask())

    for result, masks in in_threads(draw, results, THREADS, ahead=hosts.smallest(THREADS)):
        if masks:
            true_masks.add(result.example.name, *masks)
        yield result


def _scores_without(
    groups: Sequence[dict[str, State]], landmarks: Landmarks | None, training: Landmarks | None, left_out: int
) -> Scores:
    """The scores of all photos but one group. For all photos, `left_out` is -1."""
    totals: dict[str, State] = {}
    for index, states in enumerate(groups):
        if index != left_out:
            add_states(totals, states)
    scores = {name: value for state in totals.values() for name, value in state.compute().items()}
    if landmarks and training:
        is_kept = np.arange(len(landmarks.visible)) % GROUPS != left_out
        scores |= landmarks.replace(visible=landmarks.visible & is_kept[:, None]).error(training)
    return scores


def _stack(landmarks: Sequence[Landmarks]) -> Landmarks:
    joined = jax.tree.map(lambda *values: np.stack(values), *landmarks)
    return joined.replace(centroids=joined.centroids.astype(float), keypoints=joined.keypoints.astype(float))


def _say_what_is_missing(example: Example, metrics: Metrics) -> None:
    if example.mask:  # The data is a user's own, and not a benchmark.
        return
    lacking: dict[str, tuple[str, ...]] = {}
    if example.keypoints is None:
        lacking["keypoints"] = ("nmi", "ari", "keypoint_error", "consistency", "stability")
    elif example.box is None:
        lacking["boxes"] = ("keypoint_error",)
    if example.foreground is None:
        lacking["masks"] = ("foreground_iou", "background_iou", "comprehensiveness")
    for kind, names in lacking.items():
        if missing := [name for name in names if name not in metrics]:
            log.info("Not scored, since the data has no %s: %s.", kind, ", ".join(missing))

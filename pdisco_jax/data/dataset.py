"""What every reader gives. Pixels and masks are read only when they are asked for."""

import collections
import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from pdisco_jax.data.images import ImageFile, digests
from pdisco_jax.runtime.errors import UserError, some_of

SPLITS = ("train", "validation", "test")

# Each attribute's name, and the names of the classes that have it.
Concepts = Mapping[str, frozenset[str]]
Region = tuple[float, ...]  # left, top, right and bottom, as shares of an image's width and height


@dataclasses.dataclass(frozen=True)
class Example:
    """Annotations are in the stored image's pixels."""

    name: str
    label: int | None
    image: ImageFile
    box: Sequence[float] | None = None  # x, y, width, height
    keypoints: np.ndarray | None = None  # a row of x, y, visible for each
    foreground: Callable[[], np.ndarray] | None = None  # boolean
    part_labels: Callable[[], np.ndarray] | None = None  # a category for each pixel
    mask: Callable[[], np.ndarray] | None = None  # the user's own, scored over the whole photo
    region: Region | None = None  # where a model found the object. It is seen instead of the view's framing
    # A frozen backbone's features: of the "plain" test view, of it made "noisy", and of "training" views.
    cached: Mapping[str, Sequence[Callable[[], np.void]]] = dataclasses.field(default_factory=dict)

    def without_annotations(self, keep_keypoints: bool = False) -> Self:
        """The example with no annotations to read. The box stays, since it may frame the image."""
        keypoints = self.keypoints if keep_keypoints else None
        return dataclasses.replace(self, keypoints=keypoints, foreground=None, part_labels=None)


@dataclasses.dataclass(frozen=True)
class Dataset:
    layout: str
    class_names: tuple[str, ...]  # empty with no labels
    train: Sequence[Example] = ()
    validation: Sequence[Example] = ()
    test: Sequence[Example] = ()
    num_part_labels: int = 0  # the background is the last of them
    read_concepts: Callable[[], Concepts] = dict
    is_split: bool = True  # False if its source has no splits, so that everything is in `train`

    def split(self, name: str) -> Sequence[Example]:
        if not (examples := getattr(self, name) if name in SPLITS else ()):
            unseen = " that the model was not trained on" * (not self.is_split and name != "train")
            raise UserError(f"This {self.layout} data has no {name} images{unseen}.")
        return examples

    @property
    def scored_split(self) -> str:
        return "validation" if self.validation and not self.test else "test"

    def fingerprint(self) -> str:
        """Tells one training set from another by its content, wherever its folder lies."""
        listing = [self.class_names, [example.label for example in self.train], digest_of_images(self.train)]
        boxes = [list(map(float, example.box)) for example in self.train if example.box is not None]
        return hashlib.sha256(json.dumps([*listing, *boxes]).encode()).hexdigest()

    def training_hashes(self) -> frozenset[str]:
        digests([example.image for example in self.train])  # reads them in parallel
        return frozenset(example.image.short_hash for example in self.train)

    def concept_table(self, names: Sequence[str]) -> np.ndarray | None:
        """Which class has which of these concepts, if the data knows them all."""
        concepts = self.read_concepts() if names else {}
        if not names or not concepts.keys() >= set(names):
            return None
        return np.array([[label in concepts[name] for name in names] for label in self.class_names])

    def with_validation_in_training(self) -> Self:
        return dataclasses.replace(self, train=[*self.train, *self.validation], validation=())

    def with_held_out(self, fraction: float) -> Self:
        """Moves a share of each class from training to validation. Every seed gets the same images."""
        rng, held = np.random.default_rng(0), set[int]()
        for indices in _by_class(self.train):
            count = min(max(round(fraction * len(indices)), 1), len(indices) - 1)
            held.update(rng.choice(indices, count, replace=False).tolist())
        contents = digests([example.image for example in self.train])
        kept = {content for index, content in enumerate(contents) if index not in held}
        held = {index for index in held if contents[index] not in kept}  # a copy would leak its answer
        train = [example for index, example in enumerate(self.train) if index not in held]
        validation = [*self.validation, *(self.train[index] for index in sorted(held))]
        return dataclasses.replace(self, train=train, validation=validation)

    def as_split_for(self, trained_on: frozenset[str]) -> Self:
        """Divides training and validation as a model met them, so that what it learnt is never scored."""
        if not trained_on:
            return self
        both = [*self.train, *self.validation]
        digests([example.image for example in both])  # reads them in parallel
        if not (learnt := [example for example in both if example.image.short_hash in trained_on]):
            return self
        others = [x for x in self.validation or self.train if x.image.short_hash not in trained_on]
        return dataclasses.replace(self, train=learnt, validation=others)

    def as_scored_for(self, trained_on: frozenset[str]) -> Self:
        """Data with no splits is scored whole, less what the model was trained on."""
        if (divided := self.as_split_for(trained_on)) is self and not self.is_split:
            return dataclasses.replace(self, train=(), test=self.train)
        return divided

    def with_classes(self, names: Sequence[str]) -> Self:
        """Numbers the classes as a model with these names does."""
        if tuple(names) == self.class_names:
            return self
        labels = {name: label for label, name in enumerate(names)}
        if unknown := set(self.class_names) - labels.keys():
            raise UserError(
                f"The model does not know the data's classes {some_of(unknown, 3)}. "
                f"Its own are {some_of(names, 3)}. Give the data set that it was trained on."
            )

        def relabel(example: Example) -> Example:
            label = None if example.label is None else labels[self.class_names[example.label]]
            return dataclasses.replace(example, label=label)

        train, validation, test = (list(map(relabel, getattr(self, split))) for split in SPLITS)
        return dataclasses.replace(
            self, class_names=tuple(names), train=train, validation=validation, test=test
        )


def _by_class(examples: Sequence[Example]) -> list[list[int]]:
    indices = collections.defaultdict(list)
    for index, example in enumerate(examples):
        indices[example.label].append(index)
    return list(indices.values())


def with_small_classes_repeated(examples: Sequence[Example], at_least: int) -> list[Example]:
    """Fills each class up to the mean size, and to enough for `at_least` examples in all."""
    classes = _by_class(examples)
    size = math.ceil(max(len(examples), at_least) / len(classes))
    return [examples[x] for indices in classes for x in np.resize(indices, max(size, len(indices)))]


def across_classes(examples: Sequence[Example], count: int) -> list[Example]:
    """At most `count` examples, with each class in proportion."""
    ordered, count = sorted(examples, key=lambda example: example.label or 0), min(count, len(examples))
    return [ordered[index * len(ordered) // count] for index in range(count)]


def digest_of_images(examples: Sequence[Example]) -> str:
    return hashlib.sha256("".join(digests([example.image for example in examples])).encode()).hexdigest()

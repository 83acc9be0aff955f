"""What every reader gives. Pixels and masks are read only when they are asked for."""

import collections
import dataclasses
import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from pdisco_jax.data.images.copies import copies_among, copy_groups, fingerprints_of
from pdisco_jax.data.images.files import ImageFile, digests
from pdisco_jax.data.images.intensity import Intensity, Scale
from pdisco_jax.data.images.photos import Photo, scale_of
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.runtime.errors import UserError, some_of

log = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")

# Each attribute's name, and the names of the classes that have it.
Concepts = Mapping[str, frozenset[str]]
Fingerprints = frozenset[str]  # by which a model knows its training images. See `scans.fingerprints_of`
Region = tuple[float, ...]  # left, top, right and bottom, as shares of an image's width and height

WHOLE_PHOTO: Region = (0, 0, 1, 1)

_CLASSES_LOGGED = 20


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
    taught_mask: Callable[[], np.ndarray] | None = None  # to learn from: parts, or 1 for the object
    region: Region | None = None  # a tile, or a located object. A model sees it instead of its own framing
    index: int = 0  # its place in a list, once `numbered`. It seeds the example's random views and noise
    # Each reads the frozen backbone's features of one training view.
    cached_views: Sequence[Callable[[], dict[str, np.ndarray]]] = ()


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
    near_copies: bool = True  # whether a photo that looks like another counts as its copy
    taught: Sequence[Example] = ()  # the photos that have a mask to learn from
    taught_parts: tuple[str, ...] = ()  # the names of the parts in those masks; empty if they are of objects
    intensity: Intensity = None  # of its deep images

    def split(self, name: str) -> Sequence[Example]:
        if not (examples := getattr(self, name) if name in SPLITS else ()):
            unseen = " that the model was not trained on" * (name != "train")
            raise UserError(f"This {self.layout} data has no {name} images{unseen}.")
        return examples

    @property
    def scored_split(self) -> str:
        return "validation" if self.validation and not self.test else "test"

    def fingerprint(self) -> str:
        """Tells one training set from another by its content, wherever its folder lies."""
        listing = [self.class_names, [example.label for example in self.train], digest_of_images(self.train)]
        boxes = [list(map(float, example.box)) for example in self.train if example.box is not None]
        masks = [
            (x.image.digest, hashlib.sha256(x.taught_mask().tobytes()).hexdigest())
            for x in self.taught
            if x.taught_mask
        ]
        return hashlib.sha256(json.dumps([*listing, *boxes, *masks, *self.taught_parts]).encode()).hexdigest()

    def training_fingerprints(self) -> Fingerprints:
        return frozenset(fingerprints_of([example.image for example in (*self.train, *self.taught)]))

    def log_summary(self, splits: Sequence[str] = SPLITS) -> None:
        """Shows what was understood of the data."""
        counts = {
            x: collections.Counter(y.label for y in getattr(self, x)) for x in splits if getattr(self, x)
        }
        sizes = ", ".join(f"{count.total()} {split}" for split, count in counts.items())
        log.info("Data: %s, %s classes. Images: %s.", self.layout, len(self.class_names) or "no", sizes)
        if self.taught:
            kind = (
                f"{len(self.taught_parts)} parts ({some_of(self.taught_parts, 3)})"
                if self.taught_parts
                else "objects"
            )
            log.info("Learning from the masks of %d photos, which show %s.", len(self.taught), kind)
        for label, name in enumerate(self.class_names[:_CLASSES_LOGGED]):
            log.info("  %r: %s", name, ", ".join(str(count[label]) for count in counts.values()))
        if rest := self.class_names[_CLASSES_LOGGED:]:
            log.info("  and %d more classes, up to %r", len(rest), rest[-1])

    def concept_table(self, names: Sequence[str]) -> np.ndarray | None:
        """Which class has which of these concepts, if the data knows them all."""
        concepts = self.read_concepts() if names else {}
        if not names or not concepts.keys() >= set(names):
            return None
        return np.array([[label in concepts[name] for name in names] for label in self.class_names])

    def with_validation_in_training(self) -> Self:
        return dataclasses.replace(self, train=[*self.train, *self.validation], validation=())

    def with_held_out(self, fraction: float) -> Self:
        """Moves a share of each class to validation, each photo with its copies, alike for every seed."""
        require_readable([example.image for split in SPLITS for example in getattr(self, split)])
        groups = copy_groups([example.image for example in self.train], self.near_copies)
        firsts, rng, held = set(np.unique(groups, return_index=True)[1]), np.random.default_rng(0), set[int]()
        for indices in _by_class(self.train):
            if (distinct := [index for index in indices if index in firsts])[1:]:
                count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
                held.update(groups[rng.choice(distinct, count, replace=False)])
        if copies := len(groups) - len(firsts):
            log.info("%d photos are copies or near copies, and each stays with its original.", copies)
        train, validation = (
            [x for x, n in zip(self.train, groups, strict=True) if (n in held) == y] for y in (0, 1)
        )
        return dataclasses.replace(self, train=train, validation=[*self.validation, *validation])

    def as_split_for(self, trained_on: Fingerprints) -> Self:
        """Divides training and validation as a model met them."""
        if not trained_on:
            return self
        both, hashes = [*self.train, *self.validation], {x.partition(":")[0] for x in trained_on}
        require_readable([example.image for example in both])
        if not (learnt := [example for example in both if example.image.short_hash in hashes]):
            return self
        others = [x for x in self.validation or self.train if x.image.short_hash not in hashes]
        return dataclasses.replace(self, train=learnt, validation=others)

    def as_scored_for(self, trained_on: Fingerprints) -> Self:
        """The data less what a model has seen. Data with no splits is scored whole."""
        if (divided := self.as_split_for(trained_on)) is self and not self.is_split:
            divided = dataclasses.replace(self, train=(), test=self.train)
        return divided.without_copies_of(trained_on)

    def without_copies_of(self, trained_on: Fingerprints) -> Self:
        """Takes training images, and their copies, out of the splits that are scored."""
        if not trained_on:
            return self
        held, hashes = [*self.validation, *self.test], {x.partition(":")[0] for x in trained_on}
        require_readable([example.image for example in (*self.train, *held)])
        originals = {x.image.short_hash: x for x in self.train if x.image.short_hash in hashes}
        images = [[example.image for example in examples] for examples in (held, originals.values())]
        copies = copies_among(images[0], trained_on, images[1], self.near_copies)
        if copies:
            names = [
                held[n].name + (f" (of {originals[x].name})" if x in originals else "")
                for n, x in sorted(copies.items())
            ]
            log.warning("Not scoring %d training photos or copies of them: %s.", len(names), ", ".join(names))
        left_out = {id(held[n]) for n in copies}
        validation, test = ([x for x in y if id(x) not in left_out] for y in (self.validation, self.test))
        return dataclasses.replace(self, validation=validation, test=test)

    def with_intensity(self, intensity: Intensity) -> Self:
        """Shows its deep images by this scale."""

        def shown(example: Example) -> Example:
            if not isinstance(example.image, Photo):
                return example
            return dataclasses.replace(example, image=example.image.with_intensity(intensity))

        train, validation, test = (list(map(shown, getattr(self, split))) for split in SPLITS)
        return dataclasses.replace(self, train=train, validation=validation, test=test, intensity=intensity)

    def measure_scale(self) -> Scale | None:
        """The scale that its deep images need, if it has any."""
        return scale_of(example.image for split in SPLITS for example in getattr(self, split))

    def without_labels(self) -> Self:
        train, validation, test = (
            [dataclasses.replace(x, label=None) for x in getattr(self, y)] for y in SPLITS
        )
        return dataclasses.replace(self, class_names=(), train=train, validation=validation, test=test)

    def with_classes(self, names: Sequence[str]) -> Self:
        """Numbers the classes as a model with these names does."""
        if tuple(names) == self.class_names:
            return self
        labels = {name: label for label, name in enumerate(names)}
        if (unknown := set(self.class_names) - labels.keys()) and len(self.class_names) == 1:
            log.warning("The model has no class %r, so the photos count as unlabelled.", *unknown)
            return self.without_labels().with_classes(names)
        if unknown:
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
    """Picks up to `count` examples, spread evenly over the classes."""
    ordered, count = sorted(examples, key=lambda example: example.label or 0), min(count, len(examples))
    return [ordered[index * len(ordered) // count] for index in range(count)]


def numbered(examples: Sequence[Example]) -> list[Example]:
    """The examples, each with its place as its `index`."""
    return [dataclasses.replace(example, index=index) for index, example in enumerate(examples)]


def digest_of_images(examples: Sequence[Example]) -> str:
    return hashlib.sha256("".join(digests([example.image for example in examples])).encode()).hexdigest()

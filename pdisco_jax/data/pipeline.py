"""Batches of uint8 images, read ahead by grain's threads."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from pdisco_jax import hosts
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.transforms import CentreCrop, augment, centre_square

Batch = dict[str, Any]


def training_batches(
    examples: Sequence[Example],
    *,
    size: int,
    batch_size: int,
    seed: int,
    steps: range,
    passes: int = 1,
    augmented: bool = True,
    threads: int = 0,
) -> Iterator[Batch]:
    """A batch depends on the seed and its step alone, so a run resumes from a step number.

    A host reads its own share of each of the batch's `passes`.
    """

    def view(example: Example, rng: np.random.Generator) -> Batch:
        seen = (
            {"image": augment(example.image.decode(size), size, rng)} if augmented else _plain(example, size)
        )
        return seen | {"label": np.int32(example.label)}

    stream = grain.MapDataset.source(examples).seed(seed).shuffle().repeat().random_map(view)
    used_per_epoch = len(examples) // batch_size * batch_size

    def read(position: int) -> Batch | None:
        epoch, index = divmod(position, used_per_epoch)  # passes over each epoch's partial batch
        return stream[epoch * len(examples) + index]

    return _prefetch(read, steps, np.arange(batch_size).reshape(passes, -1), threads)


def evaluation_batches(
    examples: Sequence[Example], *, size: int, batch_size: int, threads: int = 0
) -> Iterator[Batch]:
    """Every example once, in order. The last batch is padded, and `valid` is False on the padding."""

    def read(index: int) -> Batch:
        view = _test_view(examples[min(index, len(examples) - 1)], size)
        return view | {"index": np.int32(index), "valid": np.bool_(index < len(examples))}

    return _prefetch(read, range(-(-len(examples) // batch_size)), np.arange(batch_size), threads)


def _plain(example: Example, size: int) -> Batch:
    """The test view's pixels or, where they are cached, its tokens."""
    if example.features:
        return {"tokens": example.features()["tokens"]}
    return {"image": centre_square(example.image.decode(size), size)}


def _test_view(example: Example, size: int) -> Batch:
    view = _plain(example, size) | {"label": np.int32(example.label)}
    if example.box is None and not (example.foreground or example.part_labels):
        return view
    crop = CentreCrop(*example.image.size(), size)
    if example.box is not None:
        view["box"] = crop.box(example.box)
    if example.keypoints is not None:
        view["keypoints"] = crop.keypoints(example.keypoints)
    if example.foreground is not None:
        view["foreground"] = crop.mask(example.foreground())
    if example.part_labels is not None:
        view["part_labels"] = crop.mask(example.part_labels())
    return view


def _prefetch(
    read: Callable[[int], Any], numbers: range, places: np.ndarray, threads: int
) -> Iterator[Batch]:
    """This host's share of the batches with these `numbers`. `read` takes a position in the whole stream."""
    own = hosts.own_share(places).ravel().tolist()
    batch_size = len(own)
    views = grain.MapDataset.range(numbers.start * batch_size, numbers.stop * batch_size).map(
        lambda index: read(index // batch_size * places.size + own[index % batch_size])
    )
    threads = threads or min(os.cpu_count() or 1, 32)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(2 * batch_size, threads))
    with contextlib.closing(views.to_iter_dataset(options).batch(batch_size).__iter__()) as batches:
        yield from batches

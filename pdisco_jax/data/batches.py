"""Batches of uint8 images or of their cached features, read ahead by grain."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from pdisco_jax.data import workers
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.views import View
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.hardware import CORES

# An image is under "image", or its features are under "features".
Batch = dict[str, Any]


def training_batches(
    examples: Sequence[Example],
    view: View,
    *,
    batch_size: int,
    seed: int,
    steps: range,
    microbatches: int = 1,
    threads: int = 0,
) -> Generator[Batch, None, None]:
    """A batch depends on the seed and its step alone, so a run resumes from a step number.

    A host reads its own share of each of the batch's `microbatches`.
    """
    import grain

    def draw(example: Example, rng: np.random.Generator) -> Batch:
        if views := example.cached.get("training"):
            return _features(views[int(rng.integers(len(views)))]()) | _label(example)
        return {"image": view.drawn(example, rng)} | _label(example)

    stream = grain.MapDataset.source(examples).seed(seed).shuffle().repeat().random_map(draw)
    per_epoch, used_per_epoch = len(examples), len(examples) // batch_size * batch_size

    def read(position: int) -> Batch | None:
        epoch, index = divmod(position, used_per_epoch)  # passes over each epoch's partial batch
        return stream[epoch * per_epoch + index]

    processes = 0 if threads else _processes(examples, view, len(steps), batch_size)
    return _prefetch(read, steps, np.arange(batch_size).reshape(microbatches, -1), threads, processes)


def evaluation_batches(
    examples: Sequence[Example], view: View, *, batch_size: int, noisy: bool = False
) -> Iterator[Batch]:
    """Every example's test view once, with its annotations.

    Noise cannot be added to features, so with `noisy` a cached example also brings inputs for that pass.
    """
    return _in_order(lambda index: _annotated(examples[index], view, noisy), examples, view, batch_size)


def view_batches(
    examples: Sequence[Example], view: View, *, places: Sequence[int], each: int, batch_size: int
) -> Iterator[Batch]:
    """The pixels of `each` training views of every example. Its place in its split seeds them, and no run."""

    def read(position: int) -> Batch:
        index = places[position // each] * each + position % each
        pixels = view.drawn(examples[position // each], np.random.default_rng(index))
        return {"image": pixels, "index": np.int32(index)}

    return _in_order(read, examples, view, batch_size, each)


def _in_order(
    read: Callable[[int], Batch], examples: Sequence[Example], view: View, batch_size: int, each: int = 1
) -> Iterator[Batch]:
    """The last batch is padded, and `valid` is False on the padding."""
    count = len(examples) * each

    def padded(index: int) -> Batch:
        return {"index": np.int32(index), "valid": np.bool_(index < count)} | read(min(index, count - 1))

    steps = -(-count // batch_size)
    processes = _processes(examples, view, steps, batch_size)
    return _prefetch(padded, range(steps), np.arange(batch_size), processes=processes)


def _processes(examples: Sequence[Example], view: View, steps: int, batch_size: int) -> int:
    """Cached features need no decoding, and each process would get a copy of them."""
    return 0 if any(x.cached for x in examples[:1]) else workers.count(steps, batch_size, 3 * view.size**2)


def _label(example: Example) -> Batch:
    return {} if example.label is None else {"label": np.int32(example.label)}


def _features(record: np.void) -> Batch:
    return {"features": {name: record[name] for name in record.dtype.names or ()}}


def _annotated(example: Example, view: View, noisy: bool) -> Batch:
    def read(purpose: str) -> Batch:
        views = example.cached.get(purpose)
        return _features(views[0]()) if views else {"image": view.plain(example)}

    row = read("plain") | _label(example)
    if noisy and example.cached:
        row["noisy"] = read("noisy")
    if example.keypoints is None and not (example.foreground or example.part_labels):
        return row
    crop = view.crop(*(size := example.image.size()), example.box)
    if example.region:  # The annotations are in the view's framing, so the maps must be pasted into it.
        corners = np.insert(np.reshape(example.region, (2, 2)) * size, 2, 1, axis=1)
        row["region"] = crop.keypoints(corners)[:, :2].ravel()
    if example.keypoints is not None:
        row["keypoints"] = crop.keypoints(example.keypoints)
    if example.keypoints is not None and example.box is not None:
        row["box"] = crop.box(example.box)
    if example.foreground is not None:
        row["foreground"] = crop.mask(example.foreground())
    if example.part_labels is not None:
        row["part_labels"] = crop.mask(example.part_labels())
    return row


def _prefetch(
    read: Callable[[int], Any], numbers: range, places: np.ndarray, threads: int = 0, processes: int = 0
) -> Generator[Batch, None, None]:
    """This host's share of the batches with these `numbers`. `read` takes a position in the whole stream."""
    import grain  # It brings Orbax, which `predict` would wait for.

    own = hosts.own_share(places).ravel().tolist()
    batch_size = len(own)
    indices = grain.MapDataset.range(numbers.start * batch_size, numbers.stop * batch_size)
    views = indices.map(lambda index: read(index // batch_size * places.size + own[index % batch_size]))
    if processes:
        yield from workers.spread(views.batch(batch_size), processes)
        return
    threads = threads or min(CORES, workers.MOST_THREADS)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(2 * batch_size, threads))
    with contextlib.closing(views.to_iter_dataset(options).batch(batch_size).__iter__()) as batches:
        yield from batches

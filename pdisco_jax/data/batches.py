"""Reads ahead of the devices: shuffled batches for training, and examples in order for everything else."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Generator, Iterator, Sequence

import jax
import numpy as np

from pdisco_jax.data import workers
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.files import THREADS
from pdisco_jax.data.views import View
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.batching import Row
from pdisco_jax.runtime.hardware import CORES
from pdisco_jax.runtime.threads import in_threads

# A model's rows have uint8 pixels under "image", or a dict of their features under "features".
Batch = Row  # rows, stacked along a first axis

_EXAMPLES_IN_A_MESSAGE = 32  # from a worker process


def stack(rows: Sequence[Row]) -> Batch:
    return jax.tree.map(lambda *values: np.stack(values), *rows)


def training_row(example: Example, view: View, rng: np.random.Generator) -> Row:
    """A random view of an example, as features if they are cached, with its label."""
    if example.cached_views:
        read = example.cached_views[int(rng.integers(len(example.cached_views)))]
        row: Row = {"features": read()}
    else:
        row = {"image": view.drawn(example, rng)}
    return row if example.label is None else row | {"label": np.int32(example.label)}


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
    """This host's share of each step's batch, which depends on the seed and the step alone.

    Args:
      examples: one epoch, which is shuffled anew each time. Its last, partial batch is left out.
      view: how they are cut and augmented.
      batch_size: over all hosts.
      seed: of the order and the augmentation.
      steps: the steps to read for, so that a run resumes from a step number.
      microbatches: the hosts share each of these.
      threads: how many read. With 0 it is chosen, and large jobs get processes.
    """
    import grain  # It brings Orbax, which `predict` would wait for.

    shuffled = grain.MapDataset.source(examples).seed(seed).shuffle().repeat()
    stream = shuffled.random_map(lambda example, rng: training_row(example, view, rng))
    epoch_length, steps_per_epoch = len(examples), len(examples) // batch_size
    own_places = hosts.own_share(np.arange(batch_size).reshape(microbatches, -1)).ravel().tolist()
    share = len(own_places)

    def read(position: int) -> Row | None:
        step, place = divmod(position, share)
        epoch, step_in_epoch = divmod(step, steps_per_epoch)
        return stream[epoch * epoch_length + step_in_epoch * batch_size + own_places[place]]

    rows = grain.MapDataset.range(steps.start * share, steps.stop * share).map(read)
    # Cached features need no decoding, and each process would get a copy of them.
    decodes = not any(example.cached_views for example in examples[:1])
    if decodes and not threads and (processes := workers.count(len(steps), batch_size, 3 * view.size**2)):
        yield from workers.spread(rows.batch(share), processes)
        return
    threads = threads or min(CORES, workers.MOST_THREADS)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(2 * share, threads))
    with contextlib.closing(rows.to_iter_dataset(options).batch(share).__iter__()) as batches:
        yield from batches


def read_in_order(
    read: Callable[[Example], list[Row]], examples: Sequence[Example], side: int
) -> Iterator[list[Row]]:
    """Each example's rows of `side` pixels, read in threads or, for a large job, in processes."""
    starts = range(0, len(examples), _EXAMPLES_IN_A_MESSAGE)
    processes = workers.count(len(starts), _EXAMPLES_IN_A_MESSAGE, 3 * side**2)
    if not processes:
        yield from in_threads(read, examples, THREADS)
        return
    import grain

    def read_several(start: int) -> tuple[np.ndarray, Batch]:
        """Stacked, since each array costs a block of shared memory."""
        by_example = [read(example) for example in examples[start : start + _EXAMPLES_IN_A_MESSAGE]]
        return np.array([len(rows) for rows in by_example]), stack(list(itertools.chain(*by_example)))

    chunks = grain.MapDataset.source(starts).map(read_several)
    messages: Iterator[tuple[np.ndarray, Batch]] = workers.spread(chunks, processes)
    for message in messages:
        counts, batch = jax.tree.map(np.array, message)  # copies, which free the shared memory
        rows = (jax.tree.map(operator.itemgetter(row), batch) for row in range(counts.sum()))
        yield from (list(itertools.islice(rows, count)) for count in counts.tolist())

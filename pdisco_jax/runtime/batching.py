"""The one place where a forward pass is batched: padded, laid over this host's devices, and streamed."""

import collections
import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pdisco_jax.runtime import devices
from pdisco_jax.runtime.devices import BY_IMAGE, REPLICATED
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.hardware import CORES
from pdisco_jax.runtime.threads import in_threads

log = logging.getLogger(__name__)

Row = dict[str, Any]  # one image's inputs, as arrays or as containers of them
# A pure function of weights, which every device holds, and of stacked rows. Its output is arrays, whose first
# axis is the batch. A `Batcher` hands them back row by row.
type Program[Weights, Output] = Callable[[Weights, Row], Output]
# Binds a program's keyword settings. Equal settings give the same object, and so share their compiled code.
with_settings = functools.lru_cache(maxsize=64)(functools.partial)

HELD_BYTES = 2**27  # of photos that wait in memory for one batch

_MOST_CPU_STREAMS = 8


class Batcher:
    """Runs programs over any number of rows in batches of one size, so that each compiles once.

    Attributes:
      mesh: some of this host's devices.
      batch_size: over all of them. It falls if a device runs out of memory.
    """

    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self.mesh = mesh
        self.batch_size = batch_size + -batch_size % mesh.size

    def map[Weights, Output, Item](
        self,
        program: Program[Weights, Output],
        weights: Weights,
        items: Iterable[tuple[Item, Sequence[Row]]],
        held_bytes: Callable[[Item], int] | None = None,
    ) -> Iterator[tuple[Item, list[Output]]]:
        """Yields each item with its rows' outputs as NumPy arrays, in order, holding only a few batches.

        Args:
          program: what to run.
          weights: its first argument, on the mesh already.
          items: each with one or more rows.
          held_bytes: the memory that an item holds while it waits. A batch starts early if they hold much.
        """
        waiting: collections.deque[tuple[Item, int]] = collections.deque()  # with their numbers of rows

        def batches() -> Iterator[list[Row]]:
            rows: list[Row] = []
            held = 0
            for item, own_rows in items:
                waiting.append((item, len(own_rows)))
                held += held_bytes(item) if held_bytes else 0
                rows += own_rows
                while rows and (len(rows) >= self.batch_size or held > HELD_BYTES):
                    size = self.batch_size
                    yield rows[:size]
                    rows, held = rows[size:], 0
            if rows:
                yield rows

        done: collections.deque[Output] = collections.deque()
        for outputs in in_streams(functools.partial(self._run_batch, program, weights), batches(), self.mesh):
            done += outputs
            while waiting and waiting[0][1] <= len(done):
                item, count = waiting.popleft()
                yield item, [done.popleft() for _ in range(count)]

    def run[Weights, Output](
        self, program: Program[Weights, Output], weights: Weights, rows: Iterable[Row]
    ) -> list[Output]:
        """`map` for rows that are at hand."""
        return [output for _, (output,) in self.map(program, weights, ((None, [row]) for row in rows))]

    def _run_batch[Weights, Output](
        self, program: Program[Weights, Output], weights: Weights, rows: list[Row]
    ) -> list[Output]:
        """The rows' outputs. If a device runs out of memory, it halves the batch size and tries again."""
        outputs: list[Output] = []
        while len(outputs) < len(rows):
            size = self.batch_size
            real = rows[len(outputs) : len(outputs) + size]
            batch = jax.tree.map(lambda *values: np.stack(values), *real, *real[-1:] * (size - len(real)))
            try:
                placed = devices.place(batch, self.mesh, BY_IMAGE)
                stacked = jax.device_get(compile_program(program, self.mesh)(weights, placed))
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._shrink(size, error)
                continue
            outputs += [jax.tree.map(operator.itemgetter(row), stacked) for row in range(len(real))]
        return outputs

    def _shrink(self, failed_size: int, error: Exception) -> None:
        if failed_size == self.mesh.size:
            raise UserError(
                "A device ran out of memory with a single image. Close other programs that use it, or use a "
                "smaller model."
            ) from error
        smaller = self.mesh.size * round_down_to_8(failed_size // self.mesh.size // 2)
        if smaller < self.batch_size:  # Another thread may have lowered it already.
            log.warning("A device ran out of memory, so batches now hold %d images.", smaller)
            self.batch_size = smaller


def in_streams[Item, Result](
    run: Callable[[Item], Result], batches: Iterable[Item], mesh: Mesh
) -> Iterator[Result]:
    """Each batch's result, with later ones under way. `run` waits for the devices."""
    batches = iter(batches)
    yield from map(run, itertools.islice(batches, 1))  # alone, so that it is compiled once
    if mesh.size == 1 and mesh.devices.flat[0].platform == "cpu":
        # Cores lose time waiting for each other within one batch, so each takes a batch of its own.
        yield from in_threads(run, batches, min(CORES, _MOST_CPU_STREAMS))
    else:  # One batch is computed while the other travels.
        yield from in_threads(run, batches, threads=2, ahead=1)


@functools.lru_cache(maxsize=64)
def compile_program[Weights, Output](program: Program[Weights, Output], mesh: Mesh) -> jax.stages.Wrapped:
    """The program as a function of the whole batch, which each device runs on its own share."""

    def on_one_device(weights: Weights, batch: Row) -> Output:  # A `partial` has no name for JAX to show.
        return program(weights, batch)

    return devices.jit(devices.per_device(on_one_device, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE))


def round_down_to_8(images: int) -> int:
    """A device's share of a batch. With other numbers, XLA pads and slices round every matmul on a GPU."""
    return images - images % 8 if images >= 8 else max(images, 1)

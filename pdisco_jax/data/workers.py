"""Processes that decode, augment and draw, where threads would queue for Python's lock."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING

import jax
from threadpoolctl import threadpool_limits

from pdisco_jax.data.images.files import THREADS
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.hardware import CORES

if TYPE_CHECKING:
    import grain

MOST_THREADS = 8  # more are slower

_FEWEST_IMAGES = 4_000  # to repay the seconds that processes take to start
_FEWEST_DRAWN = 600  # likewise: drawing a photo holds the lock far longer than reading it
_BATCHES_HELD = 4  # by each process, in shared memory


def count(steps: int, batch_size: int, image_bytes: int) -> int:
    """How many processes suit this much work on this machine, or 0 where threads do as well."""
    if steps * batch_size < _FEWEST_IMAGES or sys.platform != "linux":
        return 0
    room = shutil.disk_usage("/dev/shm").free // (2 * _BATCHES_HELD * batch_size * image_bytes)
    processes = min(CORES - 2, room, 32)
    return processes if processes >= MOST_THREADS - 2 else 0


def count_for_drawing(photos: int) -> int:
    """As `count`, for work at each photo's own resolution."""
    return min(CORES - 2, THREADS) if photos >= _FEWEST_DRAWN and CORES >= MOST_THREADS else 0


@contextlib.contextmanager
def in_processes[Item, Result](
    function: Callable[[Item], Result], processes: int
) -> Iterator[Callable[[Item], Result]]:
    """Yields `function`, such that each thread's call runs in another process. With none it runs in place."""
    if not processes:
        yield function
        return
    submitting = threading.Lock()

    def call(item: Item) -> Result:
        try:
            with submitting, _without_the_script():  # Any call may start a process.
                future = pool.submit(function, item)
            return future.result()
        except BrokenProcessPool as error:
            raise UserError(
                "A worker process was killed, perhaps for lack of memory. Allow fewer cores, as with taskset."
            ) from error

    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_on_the_cpu) as pool:
        yield call


def spread[Result](batches: "grain.MapDataset[Result]", processes: int) -> Iterator[Result]:
    """The same batches in the same order, whatever the count."""
    import grain

    alone = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(processes)
    shared = alone.mp_prefetch(options, worker_init_fn=_follow_the_parent).__iter__()
    try:
        with _without_the_script():
            first = list(itertools.islice(shared, 1))  # starts them
        yield from itertools.chain(first, shared)
    finally:
        shared.close()
        del shared
        gc.collect()  # grain holds each worker's last batch in a cycle, which Python would report as leaked


@contextlib.contextmanager
def _without_the_script() -> Iterator[None]:
    """A new process would run the user's script again. What it is sent needs nothing from that."""
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _start_on_the_cpu() -> None:
    _follow_the_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # by which the pool ends the others, if one dies
    jax.config.update("jax_platforms", "cpu")
    threadpool_limits(1, "blas")


def _follow_the_parent(*_: int) -> None:
    """A worker outlasts a signal to stop, while the run saves, and never outlasts the run."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def leave_with_the_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()

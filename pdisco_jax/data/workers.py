"""Processes that decode and augment, where threads would queue for Python's lock."""

import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from pdisco_jax.runtime.hardware import CORES

MOST_THREADS = 8  # more are slower

_FEWEST_IMAGES = 4_000  # to repay the seconds that processes take to start
_BATCHES_HELD = 4  # by each process, in shared memory


def count(steps: int, batch_size: int, image_bytes: int) -> int:
    """How many processes suit this much work on this machine, or 0 where threads do as well."""
    if steps * batch_size < _FEWEST_IMAGES or sys.platform != "linux":
        return 0
    room = shutil.disk_usage("/dev/shm").free // (2 * _BATCHES_HELD * batch_size * image_bytes)
    processes = min(CORES - 2, room, 32)
    return processes if processes >= MOST_THREADS - 2 else 0


def spread(batches: Any, processes: int) -> Iterator[Any]:
    """The same batches in the same order, whatever the count."""
    import grain

    alone = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options, script = grain.MultiprocessingOptions(processes), sys.modules["__main__"]
    shared = alone.mp_prefetch(options, worker_init_fn=_follow_the_parent).__iter__()
    try:
        # A new process would run the user's script again. grain's pickles need nothing from it.
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            first = list(itertools.islice(shared, 1))  # starts them
        finally:
            sys.modules["__main__"] = script
        yield from itertools.chain(first, shared)
    finally:
        shared.close()
        del shared
        gc.collect()  # grain holds each worker's last batch in a cycle, which Python would report as leaked


def _follow_the_parent(*_: int) -> None:
    """A worker outlasts Ctrl-C and SIGTERM, while the run saves, and never outlasts the run."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def leave_with_the_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()

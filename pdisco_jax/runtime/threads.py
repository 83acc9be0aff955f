"""Work in threads that keeps its order, and holds a bounded amount of memory."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int | None = None
) -> Iterator[Result]:
    """Like `map`, but in threads.

    Args:
      function: called once for each item.
      items: read in the caller's thread, and only as they are needed.
      threads: how many calls run at once.
      ahead: how many later items are started before a result is handed over. By default, two for each thread.
    """
    ahead = 2 * threads if ahead is None else ahead
    started: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


class Budget:
    """A semaphore whose users each take their own amount, such as a photo's pixels."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = total
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        """Waits until `amount` is free. One that exceeds the total waits until it is alone."""
        amount = min(amount, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()

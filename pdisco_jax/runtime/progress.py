"""Keeps work queued, and shows how far it has got."""

import collections
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

_log = logging.getLogger("pdisco_jax")


class _LogAboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def log_to_stderr() -> None:
    _log.handlers, _log.propagate = [_LogAboveBars()], False
    _log.setLevel(logging.INFO)


def show_log_by_default() -> None:
    """For Python's users, unless their program has set up logging."""
    if not (_log.hasHandlers() or _log.level):
        log_to_stderr()


def progress_bar(items: Iterable[Result] | None, title: str, total: int, unit: str, **options: Any) -> Any:
    """Shown on a terminal, unless the log is silenced, as it is on all hosts but the leader."""
    from tqdm import tqdm

    return tqdm(items, title, total, unit=unit, disable=_log.level > logging.INFO or None, **options)


def with_progress(batches: Iterable[Result], title: str, images: int, batch_size: int) -> Iterable[Result]:
    return progress_bar(batches, title, -(-images // batch_size), "batch", leave=False)


def prefetch(results: Iterable[Result], depth: int = 2) -> Iterator[Result]:
    """Starts later results before handing over each one, so that the devices always have work."""
    queued: collections.deque[Result] = collections.deque()
    for result in results:
        queued.append(result)
        if len(queued) > depth:
            yield queued.popleft()
    yield from queued


def in_threads(function: Callable[[Any], Result], items: Iterable[Any], threads: int) -> Iterator[Result]:
    """`map`, which holds only a few items for each thread."""
    with ThreadPoolExecutor(threads) as pool:
        yield from (x.result() for x in prefetch((pool.submit(function, x) for x in items), 2 * threads))

"""Shows how far work has got: as a bar on a terminal, and as a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


_SECONDS_BETWEEN_LINES = 15.0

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


def progress_bar(title: str, total: int, unit: str, initial: int = 0, leave: bool = True) -> "tqdm":
    """Shown on a terminal, unless the log is silenced, as it is on all hosts but the leader."""
    from tqdm import tqdm

    disable = True if _log.level > logging.INFO else None  # None leaves it to whether stderr is a terminal
    return tqdm(desc=title, total=total, unit=unit, initial=initial, leave=leave, disable=disable)


def with_progress[Item](photos: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    """Yields each of `total` photos, and shows the count so far under `title`."""
    last_line = time.monotonic()
    with progress_bar(title, total, "photo", leave=False) as bar:
        for done, photo in enumerate(photos, start=1):
            bar.update()
            if bar.disable and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                _log.info("%s: %d of %d.", title, done, total)
                last_line = time.monotonic()
            yield photo

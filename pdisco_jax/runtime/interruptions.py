"""Turns SIGTERM and Ctrl-C into a request, so that the loop can save before it stops."""

import logging
import signal
import threading
from typing import Any, Self

log = logging.getLogger(__name__)


class StopRequest:
    """A second signal acts as it usually does."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # the only one that Python lets listen
            self._usual = {x: signal.signal(x, self._note) for x in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        self.__exit__()

    def stop(self, step: int) -> None:
        log.info("Stopping after step %d. Run the same command again to resume.", step)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

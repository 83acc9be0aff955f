"""Turns SIGTERM, Ctrl-C and a closed terminal into a request, so that the loop can save before it stops."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

log = logging.getLogger(__name__)

_SECONDS_TO_UNWIND = 3


@contextlib.contextmanager
def certain_interrupts() -> Iterator[None]:
    """Makes Ctrl-C end the process even where an import or a garbage collector's callback swallows it."""

    def interrupt(*_: object) -> None:
        if not deadline.ident:
            deadline.start()
        raise KeyboardInterrupt

    def leave() -> None:
        os.write(2, b"Interrupted.\n")
        os._exit(128 + signal.SIGINT)

    deadline, usual = threading.Timer(_SECONDS_TO_UNWIND, leave), signal.getsignal(signal.SIGINT)
    if (
        listens := threading.current_thread() is threading.main_thread()
        and usual is signal.default_int_handler
    ):
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        deadline.cancel()
        if listens:
            signal.signal(signal.SIGINT, usual)
        if deadline.ident:  # whatever else it was turned into
            raise KeyboardInterrupt


class StopRequest:
    """A second signal acts as it usually does."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # the only one that Python lets listen
            heard = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup, where the run goes on
                heard.append(signal.SIGHUP)
            self._usual = {number: signal.signal(number, self._note) for number in heard}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        self.__exit__()

    def stop(self, step: int) -> None:
        log.info("Stopping after step %d. Run the same command again to resume.", step)
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + (self.signal or signal.SIGTERM))

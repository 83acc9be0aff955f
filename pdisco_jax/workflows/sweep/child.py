"""Runs a command in a process that cannot outlive this one."""

import contextlib
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import IO

from pdisco_jax.runtime.interruptions import StopRequest

_TICK_SECONDS = 1
_GRACE_SECONDS = 120  # for a run to save its checkpoint
# Its input ends when we close it or die, even by SIGKILL. It then kills its group, which the command joins.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGKILL)"


def run_child(command: Sequence[str], output: IO[str], tick: Callable[[], None]) -> int:
    """Returns the exit status, and calls `tick` while it waits. Ctrl-C and SIGTERM stop both processes."""
    with (
        StopRequest() as request,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0
        ) as watchdog,
    ):
        # Outside the terminal's group, the child gets one signal and not two, so it has time to save.
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=watchdog.pid
        )
        try:
            while not (request.signal or _ends_within(child, _TICK_SECONDS)):
                tick()
            child.terminate()
            _ends_within(child, _GRACE_SECONDS)
        finally:
            child.kill()
            child.wait()
        tick()
    if request.signal:
        raise KeyboardInterrupt if request.signal == signal.SIGINT else SystemExit(128 + request.signal)
    return child.returncode


def _ends_within(child: subprocess.Popen, seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None

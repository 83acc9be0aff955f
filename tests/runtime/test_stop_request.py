import signal

import pytest

from pdisco_jax.runtime.interruptions import StopRequest


@pytest.mark.parametrize(("usual", "heard"), [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, None)])
def test_a_closed_terminal_asks_to_stop_except_under_nohup(usual, heard):
    before = signal.signal(signal.SIGHUP, usual)
    try:
        with StopRequest() as request:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert request.signal == heard

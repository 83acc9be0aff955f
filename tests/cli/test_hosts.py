"""Two real processes on loopback, with two devices each, against one process with four."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from safetensors.numpy import load_file

from tests.helpers import TINY, as_flags, assert_trees_close, tiny_settings
from tests.layouts import write_cub


@pytest.fixture
def start(tmp_path):
    started = []

    def both(*words, program=("-m", "pdisco_jax")):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num-processes=2"]
        for n in range(2):
            own = {
                "JAX_PLATFORMS": "cpu",
                "JAX_NUM_CPU_DEVICES": "2",
                "PDISCO_CACHE": str(tmp_path / f"host{n}"),
            }
            command = [sys.executable, *program, *map(str, words), *place, f"--process-id={n}"]
            started.append(subprocess.Popen(command, env=os.environ | own, stdout=subprocess.PIPE, text=True))
        return started[-2:]

    yield both
    for process in started:
        process.kill()
        process.communicate()


def finish(processes, status=0):
    printed = [process.communicate(timeout=240)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * 2
    return ["".join(line for line in text.splitlines() if "[Gloo]" not in line) for text in printed]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["cub", "cub:fast", "prototypes_cub"])
def test_two_hosts_train_stop_resume_and_evaluate_as_one_does(start, tmp_path, pdisco, config):
    cub = write_cub(tmp_path / "cub", per_class=7)  # 15 training images, and 20 to test
    small = {"train.batch_size": 8, "train.group_size": 4, "train.accumulation_steps": 2, "train.epochs": 24}
    small |= {"train.review_every": 8, "optimizer.rates.classifier": 1e-3}
    if config == "prototypes_cub":
        small |= {"train.accumulation_steps": 1, "train.epochs": 2, "data.passes": 2, "train.group_size": 1}
    train = [
        "train",
        "--config",
        config,
        *as_flags(tiny_settings(tmp_path) | small),
        "--data",
        cub,
        "--workdir",
    ]
    one, two = tmp_path / "one", tmp_path / "two"
    pdisco(*train, one)

    if config == "cub":  # one host alone hears the signal
        hosts = start(*train, two)
        while not any(two.glob("checkpoints/8*")) and hosts[1].poll() is None:
            time.sleep(0.005)
        hosts[1].send_signal(signal.SIGTERM)
        finish(hosts, status=143)
        assert not (two / "model").exists()
    assert finish(start(*train, two))[1] == ""
    assert_trees_close(*(load_file(run / "model/model.safetensors") for run in (two, one)), 1e-4)
    expected = json.loads((one / "metrics.json").read_text())
    assert json.loads((two / "metrics.json").read_text()) == pytest.approx(expected, abs=0.01)

    if config == "cub":  # Each host's ten images end in a padded batch.
        scores = finish(start("evaluate", two, "--data", cub, "--batch-size=6", "--json"))[0]
        assert json.loads(scores) == pytest.approx(expected, abs=0.01)


def test_an_error_on_one_host_stops_the_other(start, tmp_path, capfd):
    cub = write_cub(tmp_path / "cub")
    program = """
import sys
from pdisco_jax import UserError
from pdisco_jax.data.crops import CentreCrop
from pdisco_jax.runtime import hosts

def unreadable(*_):
    raise UserError("Cannot read it.")

hosts._SECONDS_TO_LEAVE = 1
if "--process-id=1" in sys.argv:
    CentreCrop.pixels = unreadable
import pdisco_jax.__main__
"""
    hosts = start("evaluate", TINY, "--data", cub, "--batch-size=4", program=("-c", program))
    assert all(process.wait(timeout=60) for process in hosts)
    assert capfd.readouterr().err.count("error: Cannot read") == 1


def test_a_host_hears_sigterm_before_the_loop_starts():
    code = """
import portpicker, signal
from pdisco_jax.runtime import hosts
hosts.join(f"127.0.0.1:{portpicker.pick_unused_port()}", 1, 0)
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGTERM

"""Real sweeps, whose runs are processes."""

import json
import signal
import subprocess
import sys
import time

import filelock
import pytest

from pdisco_jax import cli
from tests.helpers import as_flags, squeezed, tiny_settings
from tests.layouts import write, write_cub

GRID = """
config = "cub:frozen,no_equivariance"
settings = { train.checkpoint_every = 1, train.review_every = 99 }
datasets.birds.metrics = ["top1", "nmi"]
rows.broken.settings.train.num_devices = 99
rows.sound = {}
"""
WITHOUT_A_BACKEND = """
import sys, jax
from pdisco_jax import cli
jax.config.update("jax_platforms", "none")  # so that starting one fails, in this process alone
sys.exit(cli.main())
"""
PARENT = """
import sys
from pdisco_jax.workflows.sweep.child import run_child
run_child([sys.executable, "-c", *sys.argv[1:]], sys.stdout, lambda: None)
"""
CHILD = """
import signal, sys, time
def save(*_):
    time.sleep(0.2)
    sys.exit("saved")
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(20)
print("outlived")
"""


@pytest.mark.slow
def test_a_sweep_survives_a_kill_and_a_failing_run(tmp_path, pdisco, capsys):
    write(grid := tmp_path / "grid.toml", GRID)
    settings = tiny_settings(tmp_path) | {"train.batch_size": 4, "train.group_size": 4, "train.epochs": 8}
    data, out = write_cub(tmp_path / "cub"), tmp_path / "out"
    words = ["sweep", str(grid), f"--data={data}", f"--out={out}", *as_flags(settings)]
    command, run = [sys.executable, "-c", WITHOUT_A_BACKEND, *words], out / "birds/sound_k3_seed0"

    with subprocess.Popen([*command, "--rows=sound"]) as sweep:
        while not any(path.name.isdigit() for path in run.glob("checkpoints/*")):
            assert sweep.poll() is None
            time.sleep(0.01)
        sweep.kill()
    with filelock.FileLock(run / ".lock", timeout=20):  # which the run holds for as long as it lives
        assert not (run / "metrics.json").exists()
    assert pdisco(*words, "--list", "--rows=sound").endswith("started\n")
    before = json.loads(run.with_suffix(".json").read_text())["seconds"]

    start = time.monotonic()
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "birds/broken_k3_seed0 failed. 99 devices were asked for" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: 1 of 2 runs failed: birds/broken_k3_seed0")
    assert "Resuming after step" in (log := run.with_suffix(".log").read_text())
    assert 0 < json.loads(run.with_suffix(".json").read_text())["seconds"] - before < time.monotonic() - start
    scores = json.loads((run / "metrics.json").read_text())
    assert f"| sound | 3 | {scores['top1']:.2f} | {scores['nmi']:.2f} | 1 of 1 |" in squeezed(result.stdout)
    assert "| broken | 3 | - | - | 0 of 1 | - |" in squeezed(result.stdout)
    for suffix in (".md", ".tex", ".csv"):
        assert f"{scores['top1']:.1f}" in (out / f"grid{suffix}").read_text()

    assert pdisco(*words, "--rows=sound") == result.stdout
    assert run.with_suffix(".log").read_text() == log

    assert cli.main([*words, "--rows=sound", "--config.loss.entropy=0"]) == 1
    printed = capsys.readouterr()
    assert "loss.entropy was 1.0 and is now 0.0" in printed.err
    assert "| sound | 3 | - | - | 0 of 1 | - |" in squeezed(printed.out)
    assert pdisco(*words, "--tables") == result.stdout

    write(out / "grid.md", "my notes")
    assert (cli.main([*words, "--tables"]), (out / "grid.md").read_text()) == (1, "my notes")
    write(data / "images/001.Bird_1/11.jpg", b"another photo")
    assert "the files of data.dir" in pdisco(*words, "--list", "--rows=sound")


@pytest.mark.parametrize(
    ("number", "last_words"),
    [(signal.SIGINT, "saved\n"), (signal.SIGTERM, "saved\n"), (signal.SIGKILL, "")],
)
def test_no_child_outlives_its_sweep(number, last_words):
    with subprocess.Popen([sys.executable, "-c", PARENT, CHILD], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "ready\n"
        parent.send_signal(number)
        assert parent.stdout.read() == last_words  # the pipe ends when both processes have
    assert parent.returncode in (-number, 128 + number)

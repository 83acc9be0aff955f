"""A run meets signals, kills, a second run, a full disk, divergence and a damaged image."""

import io
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from pdisco_jax import cli
from pdisco_jax.report.monitor import Monitor
from tests.helpers import as_flags, assert_trees_close, tiny_settings
from tests.layouts import jpeg, write, write_cub

SETTINGS = {
    "model.backbone_mode": "frozen",
    "loss.equivariance": 0,
    "train.batch_size": 4,
    "train.group_size": 2,
}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Two epochs of five steps."""
    folder = tmp_path_factory.mktemp("inputs")
    data = {"data.dir": write_cub(folder / "cub", per_class=8), "train.num_devices": 1}
    return ["train", "--config=cub", *as_flags(tiny_settings(folder) | SETTINGS | data)]


@pytest.fixture(scope="module")
def expected(command, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    assert status_of([*command, "--workdir", workdir]) == 0
    return weights_of(workdir)


@pytest.fixture
def at_step(monkeypatch):
    def schedule(when, action):
        monkeypatch.setattr(Monitor, "step_done", lambda _, step, __: step == when and action())

    return schedule


def weights_of(workdir):
    return load_file(workdir / "model/model.safetensors")


def saved_steps(workdir):
    return [int(path.name) for path in (workdir / "checkpoints").iterdir() if path.name.isdigit()]


def status_of(words):
    try:
        return cli.main(list(map(str, words)))
    except SystemExit as exit:
        return exit.code


@pytest.mark.parametrize(
    ("number", "devices", "tolerance"), [(signal.SIGINT, 1, 0), (signal.SIGTERM, 4, 1e-4)]
)
def test_a_signal_saves_and_the_run_resumes_on_any_devices(
    command, expected, tmp_path, at_step, pdisco, number, devices, tolerance
):
    at_step(5, lambda: signal.raise_signal(number))
    assert status_of([*command, "--workdir", tmp_path]) == 128 + number
    assert saved_steps(tmp_path) == [6]
    at_step(1, lambda: pytest.fail("it started again"))
    pdisco(*command, "--workdir", tmp_path, f"--config.train.num_devices={devices}")
    assert_trees_close(weights_of(tmp_path), expected, tolerance)


def test_checkpoints_follow_the_clock(command, tmp_path, at_step):
    at_step(3, sys.exit)
    status_of([*command, "--workdir", tmp_path, "--config.train.checkpoint_minutes=0"])
    assert saved_steps(tmp_path) == [2]


def test_a_second_live_run_is_refused(command, tmp_path, at_step, refusal):
    lines = []
    at_step(1, lambda: lines.append(refusal(*command, "--workdir", tmp_path)))
    assert status_of([*command, "--workdir", tmp_path]) == 0
    assert "Another run is using" in lines[0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # orbax's late writes
def test_a_full_disk_leaves_the_last_checkpoint_whole(command, expected, tmp_path, at_step, pdisco, capsys):
    at_step(6, sys.exit)
    status_of([*command, "--workdir", tmp_path])
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("picture", "step_done"):
            patch.setattr(
                Monitor, name, lambda *_, **__: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))
            )
        try:
            status = status_of([*command, "--workdir", tmp_path])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (status, saved_steps(tmp_path)) == (1, [5])
    assert "File too large. Make room" in capsys.readouterr().err
    at_step(1, lambda: pytest.fail("it started again"))
    pdisco(*command, "--workdir", tmp_path)
    assert_trees_close(weights_of(tmp_path), expected, 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit", [100, 4000, 200_000], ids=["config", "events", "model"])
def test_a_disk_that_fills_ends_the_run_and_the_same_command_finishes(
    command, expected, tmp_path, pdisco, capsys, limit
):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        status = status_of([*command, "--workdir", tmp_path])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (status, "File too large" in capsys.readouterr().err.splitlines()[-1]) == (1, True)
    with (tmp_path / "history.jsonl").open("ab") if limit > 100 else io.BytesIO() as history:
        history.write(bytes(50) + b"\n")  # as after a power cut
    pdisco(*command, "--workdir", tmp_path)
    assert_trees_close(weights_of(tmp_path), expected, 0)


def test_ctrl_c_stops_a_command_that_swallows_it():
    code = """
import signal, time
from pdisco_jax import cli
from pdisco_jax.runtime import interruptions
def run(_):
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        time.sleep(200)
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.COMMANDS["download"].run, interruptions._SECONDS_TO_UNWIND = run, 0.1
cli.main(["download", "cub"])
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 130


def test_a_loss_that_is_not_finite_is_named_and_never_saved(command, tmp_path, capsys):
    rates = [f"--config.optimizer.rates.{group}=1e30" for group in ("modulation", "classifier")]
    assert status_of([*command, "--workdir", tmp_path, *rates]) == 1
    assert "loss/classification" in capsys.readouterr().err.splitlines()[-1]
    assert saved_steps(tmp_path) == []


def test_a_damaged_test_image_is_named_before_the_first_step(command, tmp_path, at_step, capsys):
    write(write_cub(tmp_path / "cub") / "images/005.Bird_5/52.jpg", jpeg()[:700])
    at_step(1, lambda: pytest.fail("it trained"))
    assert status_of([*command, "--workdir", tmp_path / "run", "--data", tmp_path / "cub"]) == 1
    assert "005.Bird_5/52.jpg" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_kills_change_nothing(tmp_path):
    script = Path(__file__).parents[2] / "tools/kill_and_resume.py"
    flags = as_flags(tiny_settings(tmp_path) | {"train.checkpoint_every": 2, "train.epochs": 6})
    words = [sys.executable, script, "--kills=2", "--seed=1", "--", "--config=demo", *flags]
    assert "the weights are the same" in subprocess.run(words, stdout=subprocess.PIPE, text=True).stdout

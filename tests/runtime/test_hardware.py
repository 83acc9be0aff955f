import os
import shutil
import socket
import subprocess
import time
import types
from pathlib import Path

import jax
import pytest

from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.backbones.resnet import ResNetSpec
from pdisco_jax.runtime import devices, hardware, hosts
from pdisco_jax.runtime.errors import UserError
from tests.layouts import write


@pytest.mark.parametrize(
    ("files", "extra"),
    [
        ({}, None),
        ({"dev/nvidiactl": ""}, "cuda12"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/class": "0xff0000\n"}, "tpu"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/class": "0x020000\n"}, None),
    ],
    ids=["nothing", "GPU", "TPU", "Google's network card"],
)
def test_the_extra_follows_the_hardware(tmp_path, files, extra, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name, text in files.items():
        write(tmp_path / name, text)
    assert hardware.accelerator_extra(tmp_path) == extra


def test_the_cpu_is_used_beside_an_accelerator_only_on_purpose(monkeypatch):
    monkeypatch.setattr(hardware, "accelerator_extra", lambda: "cuda13")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.make_mesh().size == 4
    jax.config.update("jax_platforms", "")
    try:
        with pytest.raises(UserError, match="has a CUDA device, but JAX sees only the CPU"):
            devices.make_mesh()
    finally:
        jax.config.update("jax_platforms", "cpu")


def program(path, body):
    write(path, f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("name", "output", "extra"),
    [
        ("nvidia-smi", "580.65.06, 9.0", "cuda13"),
        ("nvidia-smi", "570.86, 9.0", "cuda12"),
        ("nvidia-smi", "580.65.06, 7.0", "cuda12"),
        ("sinfo", "gpu:a100:4", "cuda12"),
        ("sinfo", "(null)", "cpu"),
    ],
)
def test_cuda_follows_the_driver_the_card_and_the_cluster(tmp_path, monkeypatch, name, output, extra):
    program(tmp_path / name, f"echo '{output}'")
    monkeypatch.setenv("PATH", str(tmp_path))
    if name == "nvidia-smi":
        write(tmp_path / "dev/nvidiactl", "")
    assert hardware.extra_to_install(tmp_path) == extra


def test_setup_fetches_a_python_and_follows_the_extra(tmp_path):
    """With stand-ins for an old Python, uv and pip, which note what they are asked."""
    shutil.copytree(Path(__file__).parents[2] / "tools", tmp_path / "tools")
    write(tmp_path / "pyproject.toml", "")
    write(tmp_path / ".python-version", "3.14\n")
    os.utime(tmp_path / "pyproject.toml", (0, 0))
    program(tmp_path / "bin/old", "exit 1")
    program(tmp_path / "new", 'case "$2" in pip) echo "$6" >>asked ;; *) echo cpu ;; esac')
    program(
        tmp_path / "bin/uv",
        'echo "$6" >>asked; mkdir -p .venv/bin; cp new .venv/bin/python; cp new .venv/bin/pip',
    )

    def setup(extra=""):
        env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHON": "old", "EXTRA": extra}
        return subprocess.run([tmp_path / "tools/setup.sh"], env=env, capture_output=True).returncode

    assert [setup(), setup(), setup("cuda13"), setup(), setup("cuda12"), setup("gpu")] == [0, 0, 0, 0, 1, 1]
    assert (tmp_path / "asked").read_text().split() == ["3.14", ".[dev,cpu]", ".[dev,cuda13]"]
    shutil.copy(tmp_path / "bin/old", tmp_path / ".venv/bin/python")
    assert setup() == 1


@pytest.mark.parametrize(
    ("level", "precision"),
    [("7.0", "float32"), ("7.5", "float32"), ("8.0", "bfloat16"), ("10.0", "bfloat16")],
)
def test_old_cards_keep_float32(monkeypatch, level, precision):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=level)])
    assert choose_compute(ResNetSpec((1,), False)).precision == precision


def test_the_coordinator_listens_where_the_others_reach_it(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", {"debian": "127.0.1.1", "node": "10.0.0.2"}.get)
    addresses = ["debian:1", "node:1", "127.0.0.1:1", "localhost:1"]
    assert list(map(hosts.bind_address, addresses)) == [None, *addresses[1:]]
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.3:1")
    assert hosts.bind_address("node:1") is None


def test_gpu_hosts_keep_no_compiled_programs(monkeypatch):
    updates = []
    monkeypatch.setattr(
        jax,
        "config",
        types.SimpleNamespace(
            values={"jax_compilation_cache_dir": None}, update=lambda *x: updates.append(x)
        ),
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for several in (True, False):
        monkeypatch.setattr(hosts, "are_several", several.__bool__)
        devices.keep_compiled_programs()
        assert bool(updates) != several


def test_a_tpu_run_outlives_the_connection_that_started_it(tmp_path):
    """With stand-ins for git, for pdisco, and for gcloud, which runs the last command and hangs up."""
    program(tmp_path / "bin/git", "exit 0")
    program(
        tmp_path / "bin/gcloud",
        'case "$8" in *nohup*) setsid -w sh -c "${8#--command=}; sleep 0.3; kill -HUP 0" ;; esac; exit 0',
    )
    program(tmp_path / "pdisco_jax/.venv/bin/pdisco", 'sleep 1; echo "$@"')
    script, env = Path(__file__).parents[2] / "tools/launch_tpu.sh", {"HOME": str(tmp_path)}
    env["PATH"] = f"{tmp_path}/bin:{os.environ['PATH']}"
    subprocess.run([script, "pod", "zone", "--workdir=a b"], cwd=tmp_path, env=env, check=True)
    log, deadline = tmp_path / "pdisco.log", time.monotonic() + 30
    while not log.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert log.read_text() == "train --distributed --workdir=a b\n"

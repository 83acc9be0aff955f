import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import as_flags, tiny_settings

ROOT = Path(__file__).parents[1]
FROM_THE_WHEEL = """
import os, pdisco_jax.config.files as files
assert str(files.BUNDLED).startswith(os.environ["PYTHONPATH"]), files.BUNDLED
import pdisco_jax.__main__
"""


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    assert {
        "pdisco_jax/configs/grids/cub10.toml",
        "pdisco_jax/data/benchmarks/imagenet_class_order.txt",
    } <= packed

    command = [sys.executable, "-c", FROM_THE_WHEEL, "train", "--config=demo", "--workdir=run"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([*command, *as_flags(tiny_settings(tmp_path))], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["images"] == 64
    assert (tmp_path / "run/report.html").exists()


def test_a_checkout_needs_no_symbolic_links():
    assert not [
        path for name in ("pdisco_jax", "configs") for path in (ROOT / name).rglob("*") if path.is_symlink()
    ]

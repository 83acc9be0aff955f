import json
import re
import sys
import types
from pathlib import Path

from pdisco_jax import config
from tests.helpers import as_flags, tiny_settings
from tests.layouts import write_cub


def test_the_documented_method_trains(tmp_path, monkeypatch, pdisco):
    page = (Path(__file__).parents[2] / "docs/adding-a-method.md").read_text()
    module = types.ModuleType("pdisco_jax.methods.linear")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(config.METHODS, "linear", "linear:LinearParts")
    monkeypatch.setitem(config.CHOICES, "method", ("linear",))
    flags = as_flags(tiny_settings(tmp_path) | {"method": "linear", "train.batch_size": 8, "train.epochs": 6})
    pdisco(
        "train",
        "--config=cub:cached",
        *flags,
        "--data",
        write_cub(tmp_path / "cub"),
        "--workdir",
        tmp_path / "run",
    )
    history = [json.loads(line) for line in (tmp_path / "run/history.jsonl").read_text().splitlines()]
    assert history[-1]["loss/total"] < history[0]["loss/total"]

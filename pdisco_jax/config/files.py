"""Turns `cub:frozen` or `my_config.py`, plus overrides, into a checked config."""

import copy
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pdisco_jax.config.config import Config, default_config
from pdisco_jax.config.registry import search_in
from pdisco_jax.config.settings import flatten
from pdisco_jax.runtime.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def get_config(source: str | Path, overrides: Mapping[str, Any] | None = None, **top_level: Any) -> Config:
    """Loads a bundled config or a `.py` file.

    Args:
      source: such as "folder" or "my_config.py". Variants follow a colon: "cub:frozen,no_gumbel".
      overrides: settings by dotted key, such as {"model.num_parts": 16}.
      **top_level: `method` or `seed`.
    """
    return unchecked_config(source, {**(overrides or {}), **top_level}).check()


def unchecked_config(source: str | Path, overrides: Mapping[str, Any]) -> Config:
    path, variants = _locate(source)
    if not (is_bundled := path.resolve().is_relative_to(BUNDLED.resolve())):
        search_in(str(path.parent.resolve()))
    try:
        config = as_config(runpy.run_path(str(path))["get_config"]())
    except UserError:
        raise
    except Exception as error:  # The file is the user's program, so whatever it raises is theirs to mend.
        raise UserError(f"get_config() in {path} failed: {type(error).__name__}: {error}.") from error
    if is_bundled:
        config.adopt(dict(flatten(config)))
    config.override({key: x for key, x in overrides.items() if key == "method"})  # whose variants they are
    config.count_as_chosen(*overrides.keys() & {"model.num_parts"})  # so that fine-tuning never replaces it
    return config.apply(*variants).override(overrides)


def as_config(settings: Mapping[str, Any] | ConfigDict) -> Config:
    """A copy of a config, or the defaults with these nested settings."""
    if isinstance(settings, Config):
        return copy.deepcopy(settings)
    return default_config().override(dict(flatten(settings)))


def default_workdir(source: str, *configs: Config, taught: str = "") -> str:
    """`taught` tells the masks of one teaching from those of the next."""
    path, variants = _locate(source)
    parts = "k" + "-".join(str(config.model.num_parts) for config in configs)
    if parent := Path(configs[0].model.init_from).parts:  # which decides K
        parts = f"from_{parent[-2] if parent[1:] and parent[-1] == 'model' else parent[-1]}"
    if taught:
        parts = f"taught_{taught}"
    return "runs/" + "_".join([path.stem, *variants, parts, f"seed{configs[0].seed}"])


def each_num_parts(overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The overrides once for each K in `model.num_parts=4,8,16`."""
    listed = overrides.get(key := "model.num_parts")
    return [{**overrides, key: k} for k in str(listed).split(",")] if listed else [dict(overrides)]


def _locate(source: str | Path) -> tuple[Path, list[str]]:
    name, _, listed = str(source).partition(":")
    path = Path(name).expanduser() if name.endswith(".py") else BUNDLED / f"{name}.py"
    if not path.is_file():
        bundled = sorted(str(x.relative_to(BUNDLED).with_suffix("")) for x in BUNDLED.rglob("*.py"))
        raise UserError(f"There is no config {name}. Give a .py file or one of {', '.join(bundled)}.")
    return path, listed.split(",") if listed else []

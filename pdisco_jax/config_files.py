"""Turns `cub:frozen` or `my_config.py`, plus overrides, into a checked config."""

import difflib
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pdisco_jax.config import check_config, default_config, flatten
from pdisco_jax.errors import UserError

BUNDLED = Path(__file__).parent / "configs"

Variants = dict[str, dict[str, Any]]

_PDISCOFORMER: Variants = {
    # Parts from clustering a frozen backbone's features, which are computed once. See docs/fast-recipe.md.
    "fast": {
        "data.augment": False,
        "model.backbone_mode": "frozen",
        "model.start": "clustered",
        "model.enlargement": 4,
        "loss.equivariance": 0.0,
        "optimizer.rates.prototypes": 0.0,
        "optimizer.rates.modulation": 0.03,
        "optimizer.rates.classifier": 0.03,
        "optimizer.schedule": "cosine",
        "train.batch_size": 32,
        "train.group_size": 8,
        "train.accumulation_steps": 1,
        "train.review_every": 14,
    },
    # The paper's Table 2.
    "no_background": {"loss.background": 0.0},
    "no_entropy": {"loss.entropy": 0.0},
    "no_equivariance": {"loss.equivariance": 0.0},
    "no_orthogonality": {"loss.orthogonality": 0.0},
    "no_presence": {"loss.presence": 0.0},
    "no_total_variation": {"loss.total_variation": 0.0},
    "no_layer_norm": {"model.modulation": "none"},
    "no_part_dropout": {"model.part_dropout": 0.0},
    "no_gumbel": {"model.gumbel": False},
}
_PROTOTYPES: Variants = {
    # See docs/prototypes.md.
    "fast": {
        "data.cached_views": 4,
        "data.passes": 2,
        "model.start": "clustered",
        "model.enlargement": 4,
        "optimizer.rates.backbone": 1e-3,
        "optimizer.reference_batch": 32,
        "optimizer.restarts": False,
        "optimizer.schedule": "cosine",
        "train.batch_size": 32,
        "train.first_epochs": 3,
        "train.epochs": 4,
    },
    # The supplement's Table 3.
    "no_foreground": {"model.foreground": "none"},
    "papr": {"model.foreground": "papr", "model.guide": "timm/resnet18.tv_in1k"},
    "rollout": {"model.foreground": "rollout"},
    "concepts": {"model.concepts": True, "optimizer.rates.classifier": 1e-2},
}
_ANY_METHOD: Variants = {
    "frozen": {"model.backbone_mode": "frozen"},  # PDiscoFormer's Table 5
    "cached": {"model.backbone_mode": "frozen", "data.cached_views": 4},
}


def variants_of(method: str) -> Variants:
    return {"pdiscoformer": _PDISCOFORMER, "prototypes": _PROTOTYPES}.get(method, {}) | _ANY_METHOD


def load_config(source: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a file or a bundled config. Variants follow a colon, with commas between them."""
    path, variants = _locate(source)
    config = _run(path)
    known = variants_of(config.method)
    for variant in variants:
        if variant not in known:
            raise UserError(
                f"There is no variant {variant!r} of {path.stem}. Choose from {', '.join(known)}."
            )
        _override(config, known[variant])
    _override(config, overrides or {})
    check_config(config)
    return config


def default_workdir(source: str, *configs: ConfigDict) -> str:
    path, variants = _locate(source)
    parts = "-".join(str(config.model.num_parts) for config in configs)
    return "runs/" + "_".join([path.stem, *variants, f"k{parts}", f"seed{configs[0].seed}"])


def _locate(source: str) -> tuple[Path, list[str]]:
    name, _, listed = source.partition(":")
    path = Path(name).expanduser() if name.endswith(".py") else BUNDLED / f"{name}.py"
    if not path.is_file():
        bundled = ", ".join(
            sorted(str(x.relative_to(BUNDLED).with_suffix("")) for x in BUNDLED.rglob("*.py"))
        )
        raise UserError(f"There is no config {name}. Give a .py file or one of {bundled}.")
    return path, listed.split(",") if listed else []


def _run(path: Path) -> ConfigDict:
    try:
        written = dict(flatten(runpy.run_path(str(path))["get_config"]()))
    except Exception as error:  # The file is the user's program, so whatever it raises is theirs to mend.
        raise UserError(f"get_config() in {path} failed: {type(error).__name__}: {error}") from error
    config = default_config()
    _override(config, written)
    return config


def _override(config: ConfigDict, values: Mapping[str, Any]) -> None:
    current = dict(flatten(config))
    for key, value in values.items():
        if key not in current:
            close = difflib.get_close_matches(key, current, n=1)
            cure = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists the keys."
            raise UserError(f"Unknown config key {key}. {cure}")
        config.update_from_flattened_dict({key: _parse(key, str(value), type(current[key]))})


def _parse(key: str, text: str, kind: type) -> Any:
    try:
        return {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"{key} is {text!r}. It must be {expected}.") from None

"""A run's folder belongs to one recipe, one backbone and one training set."""

from typing import Any

from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.config import FREE_TO_CHANGE, default_config, flatten
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.data.sources import divide
from pdisco_jax.errors import UserError
from pdisco_jax.files import write_json
from pdisco_jax.methods.base import Params
from pdisco_jax.weights.model import (
    CONFIG_FILE,
    FORMAT_VERSION,
    MODEL_FOLDER,
    fingerprint,
    is_ours,
    read_versioned,
)

TRAINING_SET = "training set"


def claim(workdir: epath.Path, config: ConfigDict, backbone: Params, dataset: Dataset) -> None:
    """Records what the run is, or checks that the run already there is the same."""
    record = workdir / CONFIG_FILE
    fingerprints = {"backbone": fingerprint(backbone), TRAINING_SET: dataset.fingerprint()}
    if not record.exists():
        if taken := [
            name for name in ("checkpoints", MODEL_FOLDER, "metrics.json") if (workdir / name).exists()
        ]:
            raise UserError(
                f"{workdir} has a {taken[0]} that is not from a run of ours. Choose another --workdir."
            )
        write_json(
            record, {"format_version": FORMAT_VERSION, "config": config.to_dict(), "sha256": fingerprints}
        )
        return

    stored = read_versioned(record)
    if "config" not in stored:
        raise UserError(f"{workdir} holds a model and not a run. Choose another --workdir.")
    before = _settings(stored)
    changes = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in flatten(config)
        if key not in FREE_TO_CHANGE and before[key] != value
    ]
    changes += [
        f"its {name} differs" for name, digest in stored["sha256"].items() if fingerprints[name] != digest
    ]
    if changes:
        raise UserError(f"{workdir} holds another run: {'; '.join(changes)}. Choose another --workdir.")


def run_behind(source: epath.Path) -> epath.Path | None:
    """The run's folder, if `source` is a run or the model inside one."""
    run = source.parent if source.name == MODEL_FOLDER else source
    return run if is_ours(run / CONFIG_FILE) and "config" in read_versioned(run / CONFIG_FILE) else None


def as_divided_in(run: epath.Path, dataset: Dataset) -> Dataset:
    """The data with the run's own splits if it is the run's data, so that held-out images stay held out."""
    stored = read_versioned(run / CONFIG_FILE)
    settings = _settings(stored)
    divided = divide(dataset, settings["data.train_on_validation"], settings["data.validation_fraction"])
    if divided is dataset or divided.fingerprint() == stored["sha256"][TRAINING_SET]:
        return divided
    return dataset


def _settings(stored: dict[str, Any]) -> dict[str, Any]:
    # A setting that the run's release did not have yet was at its default.
    return dict(flatten(default_config())) | dict(flatten(stored["config"]))

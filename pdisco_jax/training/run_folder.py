"""A run's folder belongs to one recipe, one backbone and one training set."""

from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.config import FREE_TO_CHANGE, default_config, flatten
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.errors import UserError
from pdisco_jax.files import mark_as_output, write_json
from pdisco_jax.methods.base import Params
from pdisco_jax.weights.model import (
    CONFIG_FILE,
    FORMAT_VERSION,
    MODEL_FOLDER,
    fingerprint,
    is_ours,
    read_versioned,
)


def claim(workdir: epath.Path, config: ConfigDict, backbone: Params, dataset: Dataset) -> None:
    """Records what the run is, or checks that the run already there is the same."""
    record = workdir / CONFIG_FILE
    fingerprints = {"backbone": fingerprint(backbone), "training set": dataset.fingerprint()}
    stored = read_versioned(record) if record.exists() else None
    if stored and "config" not in stored:
        raise UserError(f"{workdir} holds a model and not a run. Choose another --workdir.")
    results = [*workdir.glob("checkpoints/*"), *workdir.glob(MODEL_FOLDER), *workdir.glob("metrics.json")]
    if results and not stored:
        raise UserError(f"{results[0]} is not from a run of ours. Choose another --workdir.")
    if not (results and stored):  # A run that stopped before its first checkpoint has nothing to lose.
        mark_as_output(workdir)
        write_json(
            record, {"format_version": FORMAT_VERSION, "config": config.to_dict(), "sha256": fingerprints}
        )
        return

    # A setting that the run's release did not have yet was at its default.
    before = dict(flatten(default_config())) | dict(flatten(stored["config"]))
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

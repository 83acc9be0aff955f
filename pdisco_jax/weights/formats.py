"""The names of what a run and a model store, and the version of their format."""

from typing import Any

from etils import epath

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import read_json

FORMAT_VERSION = 4  # `migrations.py` says what the earlier ones lacked

CONFIG_FILE = "config.json"  # of a run, of a model, and beside other tools' checkpoints
CARD_FILE = "README.md"  # of a model
MODEL_FOLDER, METRICS_FILE, IMAGES_FILE = "model", "metrics.json", "training_images.json"  # inside a run


def is_ours(path: epath.Path) -> bool:
    """Whether a `config.json` is of one of our runs or models."""
    content = read_json(path) if path.exists() else None
    return isinstance(content, dict) and "format_version" in content


def read_versioned(path: epath.Path) -> dict[str, Any]:
    """The content of one of our `config.json` files, if this release can read its format."""
    if not is_ours(path):
        raise UserError(f"{path} is missing or was not written by pdisco_jax. Give another folder.")
    description = read_json(path)
    if description["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {description['format_version']}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade pdisco_jax."
        )
    return description


def read_run(workdir: epath.Path) -> dict[str, Any] | None:
    """The `config.json` of the run in a folder, if that has got as far as a checkpoint or a model."""
    stored = read_versioned(workdir / CONFIG_FILE) if is_ours(workdir / CONFIG_FILE) else None
    results = [*workdir.glob("checkpoints/*"), *workdir.glob(MODEL_FOLDER), *workdir.glob(METRICS_FILE)]
    if stored is None and results:
        raise UserError(f"{results[0]} is not from a run of ours. Choose another --workdir.")
    if stored is None:
        return None
    if "config" not in stored:
        raise UserError(f"{workdir} holds a model and not a run. Choose another --workdir.")
    if not all(isinstance(stored.get(key), dict) for key in ("config", "sha256")):
        raise UserError(f"{workdir / CONFIG_FILE} is damaged. Restore it, or choose another --workdir.")
    return stored if results else None

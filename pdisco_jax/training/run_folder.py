"""A run's folder belongs to one recipe, one backbone, one training set and one live run."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath
from ml_collections import ConfigDict

from pdisco_jax import buckets, hosts
from pdisco_jax.config import FREE_TO_CHANGE, default_config, flatten
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.errors import UserError, some_of
from pdisco_jax.files import mark_as_output, read_json, remove_dead_drafts, write_json
from pdisco_jax.methods.network import Params
from pdisco_jax.weights import model
from pdisco_jax.weights.model import CONFIG_FILE, MODEL_FOLDER, is_ours, read_versioned

_IMAGES_FILE = "training_images.json"


@contextlib.contextmanager
def claimed(
    workdir: epath.Path, config: ConfigDict, backbone: Params, dataset: Dataset
) -> Iterator[epath.Path]:
    """Records what the run is, or checks that the run already there is the same, and keeps others out.

    Yields where to write. Every host does the same things, and only the leader's files are kept.
    """
    hashes = {"backbone": model.fingerprint(backbone), "training set": dataset.fingerprint()}
    record = {"format_version": model.FORMAT_VERSION, "config": config.to_dict(), "sha256": hashes}
    images = {x.name: [dataset.class_names[x.label], x.image.mark] for x in dataset.train}
    with contextlib.ExitStack() as held:
        if hosts.anywhere(hosts.is_leader() and not _lock(workdir, held)):
            raise UserError(f"Another run is using {workdir}. Stop it, or choose another --workdir.")
        buckets.forget_listings(workdir)
        if resumes := _has_results(workdir):
            _check_same(workdir, record, images)
        hosts.meet()  # all have read before one writes
        if hosts.is_leader() and resumes:
            _remove_half_model(workdir / MODEL_FOLDER)
        elif hosts.is_leader():  # A run that stopped before its first checkpoint has nothing to lose.
            mark_as_output(workdir)
            write_json(workdir / CONFIG_FILE, record)
            write_json(workdir / _IMAGES_FILE, images)
        hosts.meet()
        buckets.forget_listings(workdir)
        if not hosts.everywhere((workdir / CONFIG_FILE).exists()):
            raise UserError(f"Not every host sees {workdir}. Choose a --workdir that they share.")
        yield workdir if hosts.is_leader() else epath.Path(held.enter_context(tempfile.TemporaryDirectory()))


def _lock(workdir: epath.Path, held: contextlib.ExitStack) -> bool:
    """A lock dies with its process and a lease soon after, so a dead run never keeps out its restart."""
    try:
        if buckets.in_bucket(workdir):
            held.enter_context(buckets.lease(workdir))
        else:
            held.enter_context(filelock.FileLock(workdir / ".lock", blocking=False))
            remove_dead_drafts(workdir)
    except (filelock.Timeout, BlockingIOError):
        return False
    return True


def _remove_half_model(folder: epath.Path) -> None:
    """What a kill during an upload left. The last checkpoint gives the model again."""
    if buckets.in_bucket(folder) and not (folder / CONFIG_FILE).exists():
        folder.rmtree(missing_ok=True)


def _has_results(workdir: epath.Path) -> bool:
    stored = read_versioned(workdir / CONFIG_FILE) if (workdir / CONFIG_FILE).exists() else None
    if stored and "config" not in stored:
        raise UserError(f"{workdir} holds a model and not a run. Choose another --workdir.")
    results = [*workdir.glob("checkpoints/*"), *workdir.glob(MODEL_FOLDER), *workdir.glob("metrics.json")]
    if results and not stored:
        raise UserError(f"{results[0]} is not from a run of ours. Choose another --workdir.")
    return bool(results)


def _check_same(workdir: epath.Path, record: dict[str, Any], images: dict[str, list[str]]) -> None:
    stored = read_versioned(workdir / CONFIG_FILE)
    # A setting that the run's release did not have yet was at its default.
    before = dict(flatten(default_config())) | dict(flatten(stored["config"]))
    changes = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in flatten(record["config"])
        if key not in FREE_TO_CHANGE and before[key] != value
    ]
    differing = [name for name, digest in stored["sha256"].items() if record["sha256"][name] != digest]
    changes += [f"its {name} differs" for name in differing]
    if "training set" in differing and (workdir / _IMAGES_FILE).exists():
        earlier = read_json(workdir / _IMAGES_FILE)
        kinds = {
            "new": images.keys() - earlier.keys(),
            "gone": earlier.keys() - images.keys(),
            "changed": {name for name in images.keys() & earlier.keys() if images[name] != earlier[name]},
        }
        changes += [f"{kind}: {some_of(names, 3)}" for kind, names in kinds.items() if names]
    if changes:
        raise UserError(f"{workdir} holds another run: {'; '.join(changes)}. Choose another --workdir.")


def run_behind(source: epath.Path) -> epath.Path | None:
    """The run's folder, if `source` is a run or the model inside one."""
    run = source.parent if source.name == MODEL_FOLDER else source
    return run if is_ours(run / CONFIG_FILE) and "config" in read_versioned(run / CONFIG_FILE) else None

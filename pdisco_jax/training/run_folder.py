"""A run's folder belongs to one recipe, one backbone, one training set and one live run."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Container, Iterator

import filelock
from etils import epath

from pdisco_jax.backbones.base import Params
from pdisco_jax.config import Config
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.runtime import buckets, hosts
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import mark_as_output, read_json, remove_dead_drafts, write_json
from pdisco_jax.weights import model
from pdisco_jax.weights.model import CONFIG_FILE, METRICS_FILE, MODEL_FOLDER, is_ours, read_versioned

log = logging.getLogger(__name__)

_IMAGES_FILE = "training_images.json"
# The settings in which bundled recipes differ from those of format 1.
CHANGED_RECIPES = ("model.second_look", "model.foreground", "model.assignment", "train.first_epochs")

Unused = Callable[[list[str]], Container[str]]  # which of these settings can change nothing


def keep_earlier_recipe(workdir: epath.Path, config: Config) -> None:
    """Lets a run of format 1 finish by the command that began it, with the recipe that it began with."""
    if has_results(workdir) and (stored := read_versioned(workdir / CONFIG_FILE))["format_version"] == 1:
        changes, chosen = config.changes_from(dict(flatten(stored["config"]))), config.chosen()
        if kept := {key: changes[key][0] for key in CHANGED_RECIPES if key in changes and key not in chosen}:
            log.warning(
                "%s keeps the recipe of release 0.1.0. For today's, choose another --workdir.", workdir
            )
            config.adopt(kept)


@contextlib.contextmanager
def claimed(
    workdir: epath.Path, config: Config, backbone: Params, dataset: Dataset, unused: Unused
) -> Iterator[epath.Path]:
    """Records what the run is, or checks that the run already there is the same, and keeps others out.

    Yields where to write. Every host does the same things, and only the leader's files are kept.
    """
    hashes = {"backbone": model.fingerprint(backbone), "training set": dataset.fingerprint()}
    record = {"format_version": model.FORMAT_VERSION, "config": config.to_dict(), "sha256": hashes}
    names, train = dataset.class_names, dataset.train
    images = {x.name: [None if x.label is None else names[x.label], x.image.short_hash] for x in train}
    with contextlib.ExitStack() as held:
        if hosts.anywhere(hosts.is_leader() and not _lock(workdir, held)):
            raise UserError(f"Another run is using {workdir}. Stop it, or choose another --workdir.")
        buckets.forget_listings(workdir)
        if resumes := has_results(workdir):
            _check_same(workdir, config, hashes, images, unused)
        hosts.barrier()  # all have read before one writes
        if hosts.is_leader() and resumes:
            _remove_half_model(workdir / MODEL_FOLDER)
        elif hosts.is_leader():  # A run that stopped before its first checkpoint has nothing to lose.
            mark_as_output(workdir)
            write_json(workdir / CONFIG_FILE, record)
            write_json(workdir / _IMAGES_FILE, images)
        hosts.barrier()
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
    """Deletes what a kill during an upload left. The last checkpoint gives the model again."""
    if buckets.in_bucket(folder) and not (folder / CONFIG_FILE).exists():
        folder.rmtree(missing_ok=True)


def has_results(workdir: epath.Path) -> bool:
    stored = read_versioned(workdir / CONFIG_FILE) if (workdir / CONFIG_FILE).exists() else None
    if stored and "config" not in stored:
        raise UserError(f"{workdir} holds a model and not a run. Choose another --workdir.")
    results = [*workdir.glob("checkpoints/*"), *workdir.glob(MODEL_FOLDER), *workdir.glob(METRICS_FILE)]
    if results and not stored:
        raise UserError(f"{results[0]} is not from a run of ours. Choose another --workdir.")
    return bool(results)


def _check_same(workdir: epath.Path, config: Config, hashes: dict, images: dict, unused: Unused) -> None:
    stored = read_versioned(workdir / CONFIG_FILE)
    changed = config.changes_from(dict(flatten(stored["config"])))
    idle = unused(keys) if (keys := [key for key in changed if key not in config.free()]) else ()
    changes = [f"{key} was {changed[key][0]} and is now {changed[key][1]}" for key in keys if key not in idle]
    differing = [name for name, digest in stored["sha256"].items() if hashes[name] != digest]
    changes += [f"its {name} differs" for name in differing]
    if "training set" in differing and (workdir / _IMAGES_FILE).exists():
        earlier = read_json(workdir / _IMAGES_FILE)
        edited = {name for name in images.keys() & earlier.keys() if images[name] != earlier[name]}
        kinds = {"new": images.keys() - earlier, "gone": earlier.keys() - images, "changed": edited}
        changes += [f"{kind}: {some_of(names, 3)}" for kind, names in kinds.items() if names]
    if changes:
        raise UserError(f"{workdir} holds another run: {'; '.join(changes)}. Choose another --workdir.")


def run_behind(source: epath.Path) -> epath.Path | None:
    """The run's folder, if `source` is a run or the model inside one."""
    run = source.parent if source.name == MODEL_FOLDER else source
    return run if is_ours(run / CONFIG_FILE) and "config" in read_versioned(run / CONFIG_FILE) else None

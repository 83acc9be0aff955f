"""A run's folder belongs to one recipe, one backbone, one training set and one live run."""

import contextlib
import logging
import re
import tempfile
import uuid
from collections.abc import Callable, Container, Iterator

import filelock
from etils import epath

from pdisco_jax.backbones.base import Params
from pdisco_jax.config import Config
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.dataset import Dataset, Marks
from pdisco_jax.data.folders.listing import visible
from pdisco_jax.report.pages import REPORT_FILE
from pdisco_jax.runtime import buckets, hosts
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import mark_as_output, read_json, remove_dead_drafts, write_json
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.weights import model
from pdisco_jax.weights.exemplars import EXEMPLARS_FILE
from pdisco_jax.weights.model import CONFIG_FILE, METRICS_FILE, MODEL_FOLDER, is_ours, read_versioned

log = logging.getLogger(__name__)

PICTURE_FILE, SUGGESTIONS_FILE = "parts.png", "to_correct.csv"
_RESULTS = (METRICS_FILE, REPORT_FILE, PICTURE_FILE, SUGGESTIONS_FILE, EXEMPLARS_FILE)
_IMAGES_FILE = "training_images.json"
_LOG_NAME = re.compile(r".*(\.(log|out|err)|log.*\.txt)|std(out|err)|log", re.I)  # a shell makes these first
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


def earlier_split(workdir: epath.Path) -> Marks:
    """The training images of a run from before format 3, when near copies did not decide the split."""
    if not (has_results(workdir) and read_versioned(workdir / CONFIG_FILE)["format_version"] < 3):
        return frozenset()
    listing = workdir / _IMAGES_FILE
    return (
        frozenset(short_hash for _, short_hash in read_json(listing).values())
        if listing.exists()
        else frozenset()
    )


@contextlib.contextmanager
def claimed(
    workdir: epath.Path, config: Config, backbone: Params, dataset: Dataset, unused: Unused
) -> Iterator[OutputFolder]:
    """Records what the run is, or checks that the run already there is the same, and keeps others out.

    Yields where to write. Every host does the same things, and only the leader's files are kept.
    """
    hashes = {"backbone": model.fingerprint(backbone), "training set": dataset.fingerprint()}
    record = {"format_version": model.FORMAT_VERSION, "config": config.to_dict(), "sha256": hashes}
    names, train = dataset.class_names, dataset.train
    images = {x.name: [None if x.label is None else names[x.label], x.image.short_hash] for x in train}
    _refuse_users_folder(workdir)
    hosts.barrier()
    with contextlib.ExitStack() as held:
        if hosts.anywhere(hosts.is_leader() and not _lock(workdir, held)):
            raise UserError(f"Another run is using {workdir}. Stop it, or choose another --workdir.")
        buckets.forget_listings(workdir)
        if resumes := has_results(workdir):
            _check_same(workdir, config, hashes, images, unused)
        hosts.barrier()  # all have read before one writes
        if hosts.is_leader() and resumes:
            _set_aside_damaged_model(workdir / MODEL_FOLDER)
        elif hosts.is_leader():  # A run that stopped before its first checkpoint has nothing to lose.
            mark_as_output(workdir)
            write_json(workdir / CONFIG_FILE, record)
            write_json(workdir / _IMAGES_FILE, images)
        hosts.barrier()
        buckets.forget_listings(workdir)
        if not hosts.everywhere((workdir / CONFIG_FILE).exists()):
            raise UserError(f"Not every host sees {workdir}. Choose a --workdir that they share.")
        own = workdir if hosts.is_leader() else epath.Path(held.enter_context(tempfile.TemporaryDirectory()))
        out = OutputFolder(own, "--workdir")
        if read_versioned(workdir / CONFIG_FILE)["format_version"] < 3:
            out.adopt(_RESULTS)
        out.require_replaceable(_RESULTS)
        yield out


def _refuse_users_folder(workdir: epath.Path) -> None:
    """A new run needs a folder of its own, which it marks so that no photos are sought there."""
    if not workdir.exists() or is_ours(workdir / CONFIG_FILE):
        return
    if names := [entry.name for entry in visible(workdir) if not _LOG_NAME.fullmatch(entry.name)]:
        raise UserError(
            f"{workdir} is no run, and holds {some_of(names, 3)}. Choose a new or empty --workdir."
        )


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


def _set_aside_damaged_model(folder: epath.Path) -> None:
    """Makes way for the model, which the last checkpoint gives again."""
    if buckets.in_bucket(folder):
        if not (folder / CONFIG_FILE).exists():  # a kill during the upload left it
            folder.rmtree(missing_ok=True)
    elif folder.exists():
        try:
            model.read_model(folder)
        except (UserError, FileNotFoundError) as error:
            aside = folder.with_name(f"damaged_model_{uuid.uuid4().hex[:4]}")
            log.warning("Moving the model to %s, and writing it again: %s", aside, error)
            folder.rename(aside)


def has_results(workdir: epath.Path) -> bool:
    stored = read_versioned(workdir / CONFIG_FILE) if is_ours(workdir / CONFIG_FILE) else None
    if (
        stored
        and "config" in stored
        and not all(isinstance(stored.get(x), dict) for x in ("config", "sha256"))
    ):
        raise UserError(f"{workdir / CONFIG_FILE} is damaged. Restore it, or choose another --workdir.")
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
    differing = [name for name, digest in hashes.items() if stored["sha256"].get(name) != digest]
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

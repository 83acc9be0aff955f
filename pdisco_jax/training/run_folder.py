"""A run's folder belongs to one recipe, one backbone, one training set and one live run."""

import contextlib
import logging
import re
import tempfile
import uuid
from collections.abc import Callable, Container, Iterator

from etils import epath

from pdisco_jax.backbones.base import Params, fingerprint
from pdisco_jax.config import Config
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.data.folders.listing import visible
from pdisco_jax.pipeline.exemplars import EXEMPLARS_FILE
from pdisco_jax.report.pages import REPORT_FILE
from pdisco_jax.runtime import buckets, hosts
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, mark_as_output, read_json, remove_dead_drafts, write_json
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.weights.formats import (
    CONFIG_FILE,
    FORMAT_VERSION,
    IMAGES_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
    is_ours,
    read_run,
    read_versioned,
)
from pdisco_jax.weights.model import read_model

log = logging.getLogger(__name__)

PICTURE_FILE, SUGGESTIONS_FILE = "parts.png", "to_correct.csv"
_RESULTS = (METRICS_FILE, REPORT_FILE, PICTURE_FILE, SUGGESTIONS_FILE, EXEMPLARS_FILE)
_LOG_NAME = re.compile(r".*(\.(log|out|err)|log.*\.txt)|std(out|err)|log", re.I)  # a shell makes these first

Unused = Callable[[list[str]], Container[str]]  # which of these settings can change nothing
Images = dict[str, list[str | None]]  # each training image's class and short hash, by its name


@contextlib.contextmanager
def claimed(
    workdir: epath.Path, config: Config, backbone: Params, dataset: Dataset, unused: Unused
) -> Iterator[OutputFolder]:
    """Records what the run is, or checks that the run already there is the same, and keeps others out.

    Yields where to write. Every host does the same things, and only the leader's files are kept.
    """
    hashes = {"backbone": fingerprint(backbone), "training set": dataset.fingerprint()}
    record = {"format_version": FORMAT_VERSION, "config": config.to_dict(), "sha256": hashes}
    names, train = dataset.class_names, dataset.train
    images: Images = {
        x.name: [None if x.label is None else names[x.label], x.image.short_hash] for x in train
    }
    _refuse_users_folder(workdir)
    hosts.barrier()
    with contextlib.ExitStack() as held:
        _lock(workdir, held)
        buckets.forget_listings(workdir)
        resumes = read_run(workdir) is not None
        if resumes:
            _check_same(workdir, config, hashes, images, unused)
        hosts.barrier()  # all have read before one writes
        if hosts.is_leader() and resumes:
            _set_aside_damaged_model(workdir / MODEL_FOLDER)
        elif hosts.is_leader():  # A run that stopped before its first checkpoint has nothing to lose.
            mark_as_output(workdir)
            write_json(workdir / CONFIG_FILE, record)
            write_json(workdir / IMAGES_FILE, images)
        hosts.barrier()
        buckets.forget_listings(workdir)
        if not hosts.everywhere((workdir / CONFIG_FILE).exists()):
            raise UserError(f"Not every host sees {workdir}. Choose a --workdir that they share.")
        own = workdir if hosts.is_leader() else epath.Path(held.enter_context(tempfile.TemporaryDirectory()))
        out = OutputFolder(own, "--workdir")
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


def _lock(workdir: epath.Path, held: contextlib.ExitStack) -> None:
    """The leader takes the lock, and every host stops if it cannot."""
    refusal = None
    if hosts.is_leader():
        try:
            held.enter_context(OutputFolder(workdir, "--workdir").locked())
        except UserError as error:
            refusal = error
    if hosts.anywhere(refusal is not None):
        raise refusal or UserError(f"Process 0 cannot lock {workdir}. See its error.")
    if hosts.is_leader() and not buckets.in_bucket(workdir):
        remove_dead_drafts(workdir)


def _set_aside_damaged_model(folder: epath.Path) -> None:
    """Makes way for the model, which the last checkpoint gives again."""
    if buckets.in_bucket(folder):
        if not (folder / CONFIG_FILE).exists():  # a kill during the upload left it
            folder.rmtree(missing_ok=True)
    elif folder.exists():
        try:
            read_model(folder)
        except (UserError, FileNotFoundError) as error:
            aside = folder.with_name(f"damaged_model_{uuid.uuid4().hex[:4]}")
            log.warning("Moving the model to %s, and writing it again: %s", aside, error)
            folder.rename(aside)


def _check_same(
    workdir: epath.Path, config: Config, hashes: dict[str, str], images: Images, unused: Unused
) -> None:
    stored = read_versioned(workdir / CONFIG_FILE)
    changed = config.changes_from(dict(flatten(stored["config"])))
    keys = [key for key in changed if key not in config.free()]
    idle = unused(keys) if keys else ()
    changes = [f"{key} was {changed[key][0]} and is now {changed[key][1]}" for key in keys if key not in idle]
    differing = [name for name, digest in hashes.items() if stored["sha256"].get(name) != digest]
    changes += [f"its {name} differs" for name in differing]
    if "training set" in differing and (workdir / IMAGES_FILE).exists():
        earlier = read_json(workdir / IMAGES_FILE)
        edited = {name for name in images.keys() & earlier.keys() if images[name] != earlier[name]}
        kinds = {"new": images.keys() - earlier, "gone": earlier.keys() - images, "changed": edited}
        changes += [f"{kind}: {some_of(names, 3)}" for kind, names in kinds.items() if names]
    if changes:
        raise UserError(f"{workdir} holds another run: {'; '.join(changes)}. Choose another --workdir.")


def run_behind(source: epath.PathLike) -> epath.Path | None:
    """The run's folder, if `source` is a run or the model inside one."""
    path = as_path(source)
    run = path.parent if path.name == MODEL_FOLDER else path
    return run if is_ours(run / CONFIG_FILE) and "config" in read_versioned(run / CONFIG_FILE) else None

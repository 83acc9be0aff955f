"""Everything that exists only so that models and runs of an earlier format still open.

| format | what it lacked |
|---|---|
| 1 | the localiser and the refiner, and in some files the framing |
| 2 | names and merges of parts, calibration, and perceptual hashes. Thumbnails lay inside the model |
| 3 | a scale for deep images. Near copies were not confirmed, which could give another split |

A setting or a field that is newer than a file needs nothing here, since it takes its default.
"""

import logging
from typing import Any

from etils import epath

from pdisco_jax.config import Config
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.dataset import Fingerprints
from pdisco_jax.data.images.intensity import Intensity
from pdisco_jax.pipeline.exemplars import EXEMPLARS_FILE
from pdisco_jax.runtime.files import read_json
from pdisco_jax.weights.formats import IMAGES_FILE, MODEL_FOLDER, read_run

log = logging.getLogger(__name__)

# The settings in which bundled recipes differ from those of format 1.
CHANGED_RECIPES = ("model.second_look", "model.foreground", "model.assignment", "train.first_epochs")


def upgrade_description(description: dict[str, Any]) -> dict[str, Any]:
    """A model's `config.json` as today's format has it."""
    upgraded = dict(description)
    if description["format_version"] < 2:
        upgraded["preprocessing"] = {"framing": "centre", "second_look": False} | description["preprocessing"]
    if description["format_version"] < 3:
        upgraded["parts"] = {"names": [], "merged": [], "taught": False, "follow_edges": False}
        upgraded["trust"] = {"temperature": 1.0, "most_distance": None, "most_doubt": None}
    if description["format_version"] < 4:  # Release 0.1.0 gave every deep image its type's whole range.
        intensity = "full" if description["format_version"] < 2 else None
        upgraded["preprocessing"] = upgraded["preprocessing"] | {"intensity": intensity}
    return upgraded


def remove_exemplars_inside(workdir: epath.Path) -> None:
    """Takes the thumbnails out of a model from before format 3, once its run holds them or wants none."""
    (workdir / MODEL_FOLDER / EXEMPLARS_FILE).unlink(missing_ok=True)


def keep_earlier_recipe(workdir: epath.Path, config: Config) -> None:
    """Lets a run of format 1 finish by the command that began it, with the recipe that it began with."""
    stored = read_run(workdir)
    if stored is None or stored["format_version"] > 1:
        return
    changes, chosen = config.changes_from(dict(flatten(stored["config"]))), config.chosen()
    if kept := {key: changes[key][0] for key in CHANGED_RECIPES if key in changes and key not in chosen}:
        log.warning("%s keeps the recipe of release 0.1.0. For today's, choose another --workdir.", workdir)
        config.adopt(kept)


def earlier_split(workdir: epath.Path) -> Fingerprints:
    """The training images of a run from before format 4, when other rules for copies decided the split."""
    stored = read_run(workdir)
    if stored is None or stored["format_version"] > 3 or not (workdir / IMAGES_FILE).exists():
        return frozenset()
    return frozenset(short_hash for _, short_hash in read_json(workdir / IMAGES_FILE).values())


def earlier_intensity(workdir: epath.Path) -> Intensity:
    """How a run of format 1 has shown its deep images so far, or None for any other."""
    stored = read_run(workdir)
    return "full" if stored and stored["format_version"] < 2 else None


def may_take_a_model_as_backbone(workdir: epath.Path) -> bool:
    """Whether the folder holds a run that began when `model.backbone` could be a trained model."""
    return read_run(workdir) is not None

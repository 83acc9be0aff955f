"""Every combination of parent, labels and masks works, or is refused before any work."""

import dataclasses
import itertools

import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax.weights.loading import load_model
from pdisco_jax.workflows import train as workflow
from tests.helpers import VIT

# By parent, and then with no masks, masks of objects and masks of parts: where the localiser, the refiner and
# the parts come from, or else some words of the refusal.
NEW = ("FIT FIT FIT", "FIT FIT FIT", "FIT TEACH TEACH")
FOUND = ("INHERIT INHERIT INHERIT", "INHERIT INHERIT INHERIT", "INHERIT TEACH TEACH")
TAUGHT = ("INHERIT INHERIT INHERIT", "INHERIT FIT INHERIT", "INHERIT TEACH TEACH")
TABLE = {
    ("folder", "none"): NEW,
    ("folder", "found"): FOUND,
    ("folder", "found, no classifier"): FOUND,
    ("folder", "edited"): FOUND,
    ("folder", "taught, no classifier"): TAUGHT,
    ("folder", "taught and edited"): TAUGHT,
    ("folder", "converted"): ("NONE NONE INHERIT", "FIT FIT INHERIT", "FIT TEACH TEACH"),
    ("folder", "resnet"): ("NONE NONE INHERIT", "need a ViT", "need a ViT"),
    ("folder", "prototypes"): ("is of prototypes",) * 3,
    ("prototypes_folder", "none"): ("FIT FIT FIT", "FIT FIT FIT", "objects, and not parts"),
    ("prototypes_folder", "prototypes"): ("NONE NONE INHERIT", "FIT FIT INHERIT", "objects, and not parts"),
    ("prototypes_folder", "found"): ("is of pdiscoformer",) * 3,
}
MASKS = (None, "objects", "parts")


@dataclasses.dataclass
class Case:
    config: str
    parent: str
    photos: str
    masks: str | None

    @property
    def expected(self):
        outcome = TABLE[self.config, self.parent][MASKS.index(self.masks)]
        lacks_labels = self.config == "prototypes_folder" and self.photos == "unlabelled"
        return "needs labels" if lacks_labels and "is of" not in outcome else outcome

    def run(self, train, parent, workdir):
        fresh = (
            {"model.backbone": VIT, "data.image_size": 112, "model.num_parts": 2} if parent is None else {}
        )
        return train(parent, self.photos, self.masks, self.config, fresh, workdir)


CASES = [Case(*key, *rest) for key in TABLE for rest in itertools.product(("classes", "unlabelled"), MASKS)]


def name_of(case):
    return "-".join(map(str, dataclasses.astuple(case)))


class Planned(Exception):
    pass


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_plan(case, train, parent_of, tmp_path, monkeypatch):
    def stop(plan, *_):
        raise Planned(f"{plan.localizer.name} {plan.refiner.name} {plan.parts.name}")

    parent, is_refused = parent_of(case.parent), not case.expected.isupper()
    monkeypatch.setattr(workflow, "fit_start", stop)
    with pytest.raises(pdisco_jax.UserError if is_refused else Planned, match=case.expected):
        case.run(train, parent, tmp_path / "run")
    assert (tmp_path / "run").exists() != is_refused


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.expected.isupper()], ids=name_of)
def test_every_plan_gives_the_model_that_it_says(case, train, parent_of, scene, tmp_path):
    parent = parent_of(case.parent)
    model = load_model(str(case.run(train, parent, tmp_path)))
    localizer, refiner, parts = case.expected.split()
    assert (model.localizer is None, model.refiner is None) == (localizer == "NONE", refiner == "NONE")
    assert model.network.classifies == (case.photos == "classes")
    if parts == "INHERIT":
        before = load_model(str(parent))
        assert model.parts == before.parts
        if case.config == "folder":
            np.testing.assert_array_equal(model.params["head/prototypes"], before.params["head/prototypes"])
    if refiner == "INHERIT" and not case.masks:
        np.testing.assert_array_equal(model.localizer.probe, before.localizer.probe)
        np.testing.assert_array_equal(model.refiner.probe, before.refiner.probe)
    if case.masks:
        (mask,) = (
            pdisco_jax.load(tmp_path, "float32", num_devices=1)
            .predict(scene / "unlabelled/0.png", masks=True)
            .masks
        )
        true = np.asarray(Image.open(scene / "objects/0.png")) > 0
        assert (model.refiner.probe is None) == (case.masks == "parts")
        assert np.mean((np.asarray(mask) > 0) == true) > 0.8

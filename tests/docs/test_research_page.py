"""The examples of docs/research.md, and a user's own method through every command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pdisco_jax
from pdisco_jax.data.benchmarks.creatures import draw_dataset
from pdisco_jax.report.curves import read_history
from pdisco_jax.report.monitor import Monitor
from tests.helpers import VIT, as_flags, assert_close
from tests.layouts import write, write_cub

BLOCKS = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/research.md").read_text(), re.S
)
FILES = {named[1]: block for block in BLOCKS if (named := re.match(r"# (\w+\.py)", block))}
SMALL = {"model.backbone": VIT, "data.image_size": 56, "train.num_devices": 1}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("research")
    for name, text in FILES.items():
        write(folder / name, text)
    return folder


@pytest.fixture(scope="module")
def page(folder):
    """The page's variables after it has run, with small images and few epochs in each config."""
    examples, real = draw_dataset(5, 0).train, pdisco_jax.get_config
    unseen = draw_dataset(0, 1).test
    names = {
        "images": np.stack([example.image.decode() for example in examples]),
        "unseen": np.stack([example.image.decode() for example in unseen]),
        "unseen_masks": np.stack([example.foreground() for example in unseen]),
        "labels": np.array([example.label for example in examples]),
        "masks": np.stack([example.foreground() for example in examples]),
    }

    def small(source, **options):
        config = real(source, **options)
        config.adopt({"data.image_size": 112, "train.num_devices": 1, "train.epochs": 4})
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(pdisco_jax, "get_config", small)
        for block in BLOCKS:
            if block not in FILES.values():
                exec(block, names)
    return names


def test_arrays_train_and_are_scored_as_the_run_was(page, folder):
    stored = json.loads((folder / "runs/arrays/metrics.json").read_text())
    assert page["scores"] == pytest.approx(stored, abs=0.01)
    assert (stored["split"], stored["images"], "photo_iou" in stored) == ("validation", 8, True)
    returned, loaded = (
        x.predict(page["images"][:3]) for x in (page["model"], pdisco_jax.load(folder / "runs/arrays"))
    )
    assert_close(returned.part_logits, loaded.part_logits, 1e-5)
    assert page["model"].class_names == tuple("01234567")


def test_with_no_labels_there_are_parts_and_no_classifier(page, folder):
    result = pdisco_jax.load(folder / "runs/unlabelled").predict(page["images"][:2])
    assert result.part_maps.shape == (2, 56, 56, 5)
    assert "head/classifier" not in page["parts_only"].params
    with pytest.raises(pdisco_jax.UserError, match="no classifier"):
        _ = result.labels
    for model, labels in ((page["parts_only"], range(8)), (page["model"], None)):
        scores = pdisco_jax.evaluate(model, pdisco_jax.dataset(page["unseen"], labels))
        assert ("top1" in scores, scores["images"]) == (False, 8)


def test_fine_tuning_keeps_the_parts_and_takes_the_new_classes(page):
    before, after = (page[name].predict(page["images"][:4]) for name in ("model", "tuned"))
    assert_close(after.part_maps, before.part_maps, 1e-6)
    assert page["tuned"].class_names == ("group 0", "group 1")
    assert page["tuned"].model.trained_on > page["model"].model.trained_on


def test_the_added_loss_is_short_and_acts(page, folder):
    assert len(FILES["my_method.py"].splitlines()) < 20
    row = next(row for row in read_history(folder / "runs/equal") if "loss/total" in row)
    weights = {"equal_areas": 30, "background": 2, "concentration": 0, "total": 0}
    terms = [weights.get(key[5:], 1) * x for key, x in row.items() if key.startswith("loss/")]
    assert (row["loss/equal_areas"] > 1e-4, row["loss/total"]) == (True, pytest.approx(sum(terms), rel=1e-4))


def test_the_new_method_learns(page, folder):
    losses = [row["loss/total"] for row in read_history(folder / "runs/linear") if "loss/total" in row]
    assert losses[-1] < losses[0]


def test_a_models_own_masks_score_as_evaluate_scores_them(page):
    unseen = page["unseen"], None, page["unseen_masks"]
    scores = pdisco_jax.score(page["model"].predict(unseen[0], masks=True).masks, unseen[2])
    assert scores.items() <= pdisco_jax.evaluate(page["model"], pdisco_jax.dataset(*unseen)).items()
    assert (page["mask_scores"]["images"], page["mask_scores"]["photo_iou"] > 35) == (40, True)


def test_an_added_loss_that_reaches_nothing_is_refused(page, folder):
    config = pdisco_jax.get_config("folder", SMALL, method="my_method:EqualParts")
    with pytest.raises(pdisco_jax.UserError, match=r"loss.equal_areas can change nothing.*parts are fixed"):
        pdisco_jax.train(config, folder / "runs/idle", data=page["data"])


def test_a_method_outside_the_package_resumes_sweeps_and_is_never_imported_on_a_files_word(
    tmp_path, monkeypatch, pdisco
):
    module = FILES["my_method.py"] + "\nopen('imported', 'w').close()\n"
    write(tmp_path / "outside.py", module)
    monkeypatch.chdir(tmp_path)
    settings = SMALL | {"method": "outside:EqualParts", "train.batch_size": 8, "train.epochs": 3}
    flags = [
        *as_flags(settings | {"optimizer.rates.prototypes": 1e-3, "train.review_every": 1}),
        "--data=cub10",
    ]
    write_cub(tmp_path / "cub10")
    run = "out/birds/mine_k8_seed0"
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 2 and sys.exit())
        with pytest.raises(SystemExit):
            pdisco("train", "--config=cub:fast", *flags, "--workdir", run)
    write(tmp_path / "grid.toml", 'datasets.birds.metrics = ["nmi"]\nrows.mine.config = "cub:fast"')
    assert "1 of 1" in pdisco("sweep", "grid.toml", "--out=out", *flags)
    assert "Resuming after step 1 of 3" in Path(f"{run}.log").read_text()

    def command(*words):
        script = Path(sys.executable).with_name("pdisco")  # which has no working directory on its path
        return subprocess.run([script, *words], capture_output=True, text=True)

    Path("imported").unlink()
    refused = command("predict", run, "cub10", "--out=found")
    assert (refused.returncode, "--method" in refused.stderr, Path("imported").exists()) == (1, True, False)
    assert command("predict", run, "cub10", "--out=found", "--method=outside:EqualParts").returncode == 0
    assert "nmi" in pdisco("evaluate", run, "--data=cub10", "--method=outside:EqualParts")


def test_a_script_with_no_main_guard_runs_once_beside_worker_processes(tmp_path):
    script = """
import numpy as np, pdisco_jax
from pdisco_jax.data import batches as pipeline
from pdisco_jax.data import views as transforms
from pdisco_jax.data import workers
print("ran", flush=True)
workers.count = lambda *_: 2
data = pdisco_jax.dataset(np.zeros((4, 9, 9, 3), np.uint8))
batches = pipeline.training_batches(data.train, transforms.View(8), batch_size=2, seed=0, steps=range(5))
print(len(list(batches)))
"""
    write(tmp_path / "script.py", script)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], timeout=120).split() == [
        b"ran",
        b"5",
    ]

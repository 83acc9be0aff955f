"""Part prototypes through the commands."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import pdisco_jax
from pdisco_jax import cli
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.data.views import View
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.loading import load_model
from pdisco_jax.weights.vit_layouts import to_meta_dinov2
from pdisco_jax.workflows.evaluate import open_evaluator
from tests.helpers import DATA, RESNET, TINY, VIT, VIT_SMALL, as_flags, assert_close, load_backbone
from tests.layouts import jpeg, write, write_attributes, write_cub

# Two steps an epoch: the first stage ends after step 4, and the second after step 8.
SETTINGS = {
    "model.backbone": VIT,
    "model.num_parts": 3,
    "data.image_size": 56,
    "data.passes": 1,
    "train.batch_size": 4,
    "train.first_epochs": 2,
    "train.epochs": 2,
    "train.num_devices": 1,
    "model.precision": "float32",
}


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    return write_attributes(write_cub(tmp_path_factory.mktemp("data") / "cub"))


@pytest.fixture(scope="module")
def command(cub):
    def words(config, workdir, changes=None):
        return [
            "train",
            f"--config={config}",
            f"--data={cub}",
            f"--workdir={workdir}",
            *as_flags(SETTINGS | (changes or {})),
        ]

    return words


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert cli.main(command("prototypes_cub:concepts", folder)) == 0
    return folder


def authors_checkpoint(backbone, prototypes):
    """The release's keys, around any backbone."""
    spec, params = load_backbone(backbone)
    tensors = to_meta_dinov2(Backbone(*spec.expanded(params, 1)).to_torch())
    head = {"prototypes": prototypes, "classifier.weights": np.zeros_like(prototypes[1:, :, 0])}
    return {f"backbone.dino.{key}": np.ascontiguousarray(x) for key, x in tensors.items()} | head


@pytest.mark.slow
@pytest.mark.optimised
def test_the_authors_prototypes_get_the_authors_scores(real_data, tmp_path):
    oracle = np.load(DATA / "prototypes_cub10.npz")
    save_file(authors_checkpoint(VIT_SMALL, oracle["prototypes"]), tmp_path / "theirs.safetensors")
    evaluator, split = open_evaluator(
        tmp_path / "theirs.safetensors", open_dataset(str(real_data / "cub10")), num_devices=1
    )
    scores = evaluator.evaluate(split, brief=True).metrics
    for name in ("top1", "consistency", "distinctiveness"):
        assert scores[name] == pytest.approx(oracle[name], abs=0.05)


def test_ckpt_pth_there_and_back(tmp_path, pdisco, refusal):
    torch = pytest.importorskip("torch")
    tensors = authors_checkpoint(TINY, np.random.default_rng(0).normal(size=(6, 3, 64)).astype(np.float32))
    settings = {"num_splits": 1, "temperature": 0.5, "dataset": "CUB"}
    torch.save(
        {"state_dict": {key: torch.tensor(x) for key, x in tensors.items()}, "hparams": settings},
        tmp_path / "ckpt.pth",
    )
    pdisco("convert", tmp_path / "ckpt.pth", tmp_path / "ours")
    assert "Name a .pth file" in refusal("convert", tmp_path / "ours", tmp_path / "back", "--to=torch")
    pdisco("convert", tmp_path / "ours", tmp_path / "back.pth", "--to=torch")

    back = torch.load(tmp_path / "back.pth", weights_only=True)
    assert (back["state_dict"].keys(), settings.items() <= back["hparams"].items()) == (tensors.keys(), True)
    assert back["state_dict"]["backbone.dino.pos_embed"].shape == (1, 1370, 64)  # as their model has it
    ours, again = (load_model(str(tmp_path / name)) for name in ("ours", "back.pth"))
    assert (ours.network.spec.inserted, ours.network.head.temperature, ours.network.framing) == (
        1,
        0.5,
        "box",
    )
    for name, x in ours.params.items():
        assert_close(again.params[name], x, 1e-6)


def test_a_run_has_the_scores_that_its_data_allows_and_says_why_not_the_others(run, cub, capsys):
    assert (
        cli.main(["evaluate", str(run), f"--data={cub}", "--json", "--batch-size=7", "--precision=float32"])
        == 0
    )
    printed, stored = capsys.readouterr(), json.loads((run / "metrics.json").read_text())
    assert json.loads(printed.out) == pytest.approx(stored, abs=1e-3)
    assert {"consistency", "stability", "distinctiveness", "concept_accuracy", "nmi"} <= stored.keys()
    assert "the data has no masks: foreground_iou, background_iou, comprehensiveness" in printed.err


def test_concept_accuracy_is_against_each_classs_attributes(run, cub):
    model, test = pdisco_jax.load(run, "float32"), open_dataset(str(cub)).test
    assert model.concept_names == ("has_crown::red", "has_bill::=long")
    found = model.predict([View(56, "box").plain(example) for example in test]).concepts > 0.5
    truth = [[example.label >= 2, example.label <= 1] for example in test]
    stored = json.loads((run / "metrics.json").read_text())
    assert stored["concept_accuracy"] == pytest.approx(100 * np.mean(found == truth))


def test_each_thumbnail_is_its_prototypes_best_match_in_its_own_class(run, cub):
    model, stored = pdisco_jax.load(run, "float32"), load_model(str(run))
    examples = [example for example in open_dataset(str(cub)).train if example.label == 3]
    network = stored.network
    tokens = network.tokens(
        model.params, network.normalisation(np.stack(list(map(network.view.plain, examples))))
    )
    activations = network.apply_head(model.params, tokens, np.full(2, 3)).activations
    for part in range(3):
        image, row, column = np.unravel_index(activations[..., part].argmax(), activations.shape[:3])
        exemplar = stored.exemplars[3, part]
        assert (exemplar.source, 4 * exemplar.x, 4 * exemplar.y) == (
            examples[image].name,
            column + 0.5,
            row + 0.5,
        )
        assert (
            np.abs(np.subtract(exemplar.image(), View(168, "box").plain(examples[image]), dtype=float)).mean()
            < 3
        )
    assert "training photos" in json.loads((run / "training_thumbnails.json").read_text())["note"]
    assert 'id="explanations"' in (run / "report.html").read_text()


def test_predict_uses_a_photo_whole_and_explains_it_exactly(run, tmp_path, pdisco):
    write(photo := tmp_path / "wide.jpg", jpeg(size=(200, 60)))
    pdisco("predict", run, photo, "--out", tmp_path / "out", "--precision=float32")
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").open())
    model = pdisco_jax.load(run, "float32")
    result = model.predict(Image.open(photo).resize((56, 56), Image.Resampling.BILINEAR))
    assert sum(float(row[f"part{n}_logit"]) for n in (1, 2, 3)) == pytest.approx(
        result.logits.max(), abs=1e-4
    )
    assert set(row["concepts"].split("; ")) <= {
        "",
        *np.compress(result.concepts[0] > 0.5, model.concept_names),
    }
    assert Image.open(tmp_path / "out" / row["mask"]).size == (200, 60)
    drawn = np.subtract(Image.open(tmp_path / "out" / row["explanation"]), model.explain(photo), dtype=float)
    assert np.abs(drawn).mean() < 3


@pytest.mark.parametrize("step", [2, 5])
def test_a_run_resumes_in_either_stage_to_the_same_bits(run, command, tmp_path, monkeypatch, step):
    words = command("prototypes_cub:concepts", tmp_path, {"train.checkpoint_every": 1})
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "step_done", lambda _, done, __: done > step and interrupt())
        assert cli.main(words) == 130
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == [str(step)]
    monkeypatch.setattr(
        Monitor, "step_done", lambda _, done, __: done <= step and pytest.fail("it started again")
    )
    assert cli.main(words) == 0
    np.testing.assert_equal(load_model(str(tmp_path)).params, load_model(str(run)).params)


def interrupt():
    raise KeyboardInterrupt


def test_a_shared_model_holds_no_photo_and_no_file_name(run, tmp_path):
    shared = shutil.copytree(run / "model", tmp_path / "model")
    assert sorted(file.name for file in shared.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    texts = (shared / "config.json").read_text() + (shared / "README.md").read_text()
    assert ".jpg" not in texts.replace('"photo.jpg"', "")
    assert [bool(load_model(str(x)).exemplars) for x in (run, run / "model", shared)] == [True, True, False]


def test_thumbnails_can_be_taken_out_of_a_finished_run(run, command, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    assert cli.main(command("prototypes_cub:concepts", tmp_path, {"model.thumbnails": False})) == 0
    assert not load_model(str(tmp_path)).exemplars
    assert any(run.glob("events*.training_photos"))
    assert not any(b"PNG" in file.read_bytes() for file in tmp_path.glob("events*"))
    shown = ["show training photos" in (x / "report.html").read_text() for x in (run, tmp_path)]
    assert shown == [True, False]


def test_only_the_scores_of_activations_are_told_the_true_class(run, cub):
    dataset = open_dataset(str(cub))
    shifted = [dataclasses.replace(example, label=(example.label + 1) % 5) for example in dataset.test]
    right, wrong = (
        pdisco_jax.evaluate(run, dataclasses.replace(dataset, test=x), num_devices=1)
        for x in (dataset.test, shifted)
    )
    assert all(right[name] == wrong[name] for name in ("nmi", "keypoint_error", "map_entropy"))
    assert any(right[name] != wrong[name] for name in ("consistency", "stability", "distinctiveness"))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["prototypes_folder", "prototypes_folder:papr"])
def test_class_folders_with_a_lone_image_and_no_thumbnails(tmp_path, pdisco, config):
    for n, name in enumerate(["owl"] * 5 + ["jay"] * 3 + ["wren"]):
        write(tmp_path / f"photos/{name}/{n}.jpg", jpeg(n))
    flags = as_flags(
        SETTINGS
        | ({"model.guide": RESNET} if "papr" in config else {})
        | {"model.thumbnails": False, "data.cached_views": 2}
    )
    pdisco(
        "train",
        f"--config={config}",
        *flags,
        "--data",
        tmp_path / "photos",
        "--workdir",
        tmp_path / "run",
    )
    assert sorted(file.name for file in (tmp_path / "run/model").iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert pdisco_jax.load(tmp_path / "run").explain(tmp_path / "photos/wren/8.jpg").width < 2 * 224


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.inserted_blocks": 3}, "only 2 blocks"),
        ({"model.foreground": "papr"}, "needs a ResNet as model.guide"),
        ({"train.accumulation_steps": 2}, "whole batch at once"),
        ({"model.backbone": RESNET}, "model.inserted_blocks=0"),
        ({"model.backbone_mode": "full", "data.cached_views": 2}, "needs model.backbone_mode=frozen"),
    ],
)
def test_settings_that_cannot_go_together_are_named(command, tmp_path, capsys, changes, message):
    assert cli.main(command("prototypes_cub", tmp_path, changes)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]

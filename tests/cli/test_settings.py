"""A setting either acts or is refused."""

import copy
import json

import jax
import numpy as np
import pytest

from pdisco_jax import UserError, get_config
from pdisco_jax.config import default_config
from pdisco_jax.config.settings import flatten
from pdisco_jax.weights import tensors
from pdisco_jax.weights.loading import load_model
from tests.helpers import RESNET, TINY, VIT, as_flags, tiny_method
from tests.layouts import write_cub

SMALL = {"data.image_size": 56, "train.batch_size": 8, "train.epochs": 1, "train.num_devices": 1}


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    return write_cub(tmp_path_factory.mktemp("cub"))


@pytest.mark.parametrize(
    ("config", "setting", "message"),
    [
        ("folder:no_entropy", {}, "loss.entropy can change nothing in this run: that loss reaches no"),
        ("folder:no_equivariance", {}, "loss.equivariance can change nothing"),
        ("folder:cached", {}, "an image has one view"),
        ("folder", {"loss.presence": 3}, "parts are fixed"),
        ("folder", {"optimizer.rates.backbone": 1}, "no parameter learns at that rate"),
        ("folder", {"data.brightness": 0.1}, "data.augment is false"),
        ("folder", {"optimizer.drop_to": 0.1}, "the schedule is not `step`"),
        ("cub:no_layer_norm", {"optimizer.rates.modulation": 1}, "no parameter learns at that rate"),
        ("cub", {"loss.contrast": 1}, "it belongs to prototypes"),
        ("prototypes_cub", {"loss.entropy": 0}, "it belongs to pdiscoformer"),
        ("prototypes_cub", {"loss.concepts": 2}, "loss.concepts can change nothing"),
        ("prototypes_cub", {"model.guide": RESNET}, "only model.foreground=papr"),
        ("baselines/dino_kmeans", {}, "only clusters"),
        ("cub", {"model.backbone": TINY}, "--from"),
        ("prototypes_folder:rollout", {"method": "pdiscoformer"}, "rollout"),
        ("folder", {"model.enlargement": 2}, "the outline sets"),
        ("folder", {"model.backbone_mode": "full"}, "model.second_look reads fixed features"),
        ("cub", {"method": "pdisco"}, "Choose from pdiscoformer"),
        ("cub", {"method": "os:system"}, "is no subclass"),
    ],
)
def test_a_setting_that_can_change_nothing_is_one_line(cub, tmp_path, refusal, config, setting, message):
    flags = as_flags(SMALL | {"model.backbone": VIT} | setting)
    assert message in refusal(
        "train", "--config", config, *flags, "--data", cub, "--workdir", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("method", "own"),
    [
        ("dino_kmeans", "baselines/dino_kmeans"),
        ("pdisconet", "baselines/pdisconet"),
        ("prototypes", "prototypes_cub"),
    ],
)
def test_another_method_brings_its_recipe(method, own):
    differing = dict(set(flatten(get_config("cub", method=method))) - set(flatten(get_config(own))))
    set_by_configs = {"data.image_size", "train.batch_size", "train.group_size"}
    assert differing.keys() <= set_by_configs | ({"model.backbone"} if method == "dino_kmeans" else set())


def test_assigning_a_method_keeps_earlier_changes_and_yields_to_later_ones():
    config = default_config()
    config.model.num_parts = 11
    config.method = "huang"
    assert (config.model.num_parts, config.optimizer.name, "entropy" in config.loss) == (11, "sgd", False)
    config.optimizer.name = "adam"
    assert copy.deepcopy(config).check().chosen() == ["model.num_parts", "optimizer.name"]
    config.model.num_part = 3
    with pytest.raises(UserError, match=r"Did you mean model.num_parts"):
        config.check()


def test_a_run_that_stored_an_idle_setting_resumes_without_it(cub, tmp_path, pdisco):
    words = ["train", "--config=cub:fast", *as_flags(SMALL | {"model.backbone": VIT}), "--data", cub]
    pdisco(*words, "--workdir", tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    record["config"]["loss"] |= {"entropy": 0.0, "contrast": 5.0}
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert "top1" in pdisco(*words, "--workdir", tmp_path)


@pytest.mark.parametrize("config", ["cub:fast", pytest.param("prototypes_folder", marks=pytest.mark.slow)])
def test_fine_tuning_matches_classes_by_name(config, cub, tmp_path, pdisco, refusal):
    first, second = tmp_path / "first", tmp_path / "second"
    small = SMALL | {"model.backbone": VIT, "model.num_parts": 3}
    pdisco("train", "--config", config, *as_flags(small), "--data", cub, "--workdir", first)
    still = {"train.epochs": 0} | ({"train.first_epochs": 0} if "prototypes" in config else {})
    words = ["train", "--config", config, *as_flags(still), "--from", first, "--workdir", second]
    words += ["--data", write_cub(tmp_path / "others", classes=(4, 2, 9))]
    assert "start from has 3" in refusal(*words, "--config.model.num_parts=8")
    pdisco(*words)

    before, after = (load_model(str(run)) for run in (first, second))
    name, axis = ("head/prototypes", 0) if "prototypes" in config else ("head/classifier", 1)
    old, new = (np.moveaxis(model.params[name], axis, 0) for model in (before, after))
    np.testing.assert_allclose(new, [old[1], old[3], old[:5].mean(axis=0), *old[5:]], atol=1e-7)
    assert (after.network.spec, after.class_names[2]) == (before.network.spec, "009.Bird_9")


def test_a_models_backbone_alone_can_be_trained_on(tmp_path, pdisco):
    pdisco("convert", TINY, tmp_path / "alone", "--to=backbone")
    np.testing.assert_equal(
        *(tensors.read_tensors(tensors.locate(str(x))) for x in (tmp_path / "alone", VIT))
    )


def test_a_resnet_takes_any_image_size():
    method, params = tiny_method("baselines/pdiscoformer_resnet", {"data.image_size": 256}, RESNET)
    assert jax.eval_shape(method.network, params, np.zeros((1, 256, 256, 3), np.float32)).maps.shape == (
        1,
        16,
        16,
        4,
    )


def test_a_folder_named_like_a_hub_owner_hides_no_id(tmp_path, monkeypatch):
    (tmp_path / "timm").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tensors.hub, "download", lambda name, _: f"fetched {name}")
    assert tensors.locate("timm/resnet18.tv_in1k") == "fetched timm/resnet18.tv_in1k"


def test_keypoints_without_boxes_are_scored(cub, tmp_path, pdisco):
    (write_cub(tmp_path) / "bounding_boxes.txt").unlink()
    boxed, bare = (json.loads(pdisco("evaluate", TINY, "--data", x, "--json")) for x in (cub, tmp_path))
    assert (boxed.keys() - bare.keys(), bare.items() <= boxed.items()) == ({"keypoint_error"}, True)

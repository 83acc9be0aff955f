import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pdisco_jax import cli
from pdisco_jax.report.monitor import Monitor
from tests.helpers import as_flags, tiny_backbone_tensors, tiny_settings
from tests.layouts import jpeg, write_cub


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    settings = tiny_settings(tmp_path_factory.mktemp("backbone")) | {"data.validation_fraction": 0.125}
    return [
        "train",
        "--config=cub",
        *as_flags(settings | {"train.checkpoint_every": 3, "train.log_every": 1}),
    ]


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    assert cli.main([*command, f"--workdir={workdir}"]) == 0
    return workdir


def history_of(workdir):
    rows = [json.loads(line) for line in (workdir / "history.jsonl").read_text().splitlines()]
    return [{name: x for name, x in row.items() if name != "train/images_per_second"} for row in rows]


def weights_of(workdir):
    return (workdir / "model/model.safetensors").read_bytes()


def test_a_run_learns_and_leaves_its_scores_logs_and_pictures(finished):
    scores = json.loads((finished / "metrics.json").read_text())
    assert {"top1", "top5", "nmi", "ari", "keypoint_error", "foreground_iou", "map_entropy"} <= scores.keys()
    assert (scores["images"], scores["protocol"]) == (64, "default")
    losses = [row["loss/total"] for row in history_of(finished) if "loss/total" in row]
    assert len(losses) == 14
    assert np.mean(losses[-3:]) < np.mean(losses[:3]) - 0.5

    events = EventAccumulator(str(finished)).Reload()
    expected = {
        "loss/equivariance",
        "loss/presence",
        "part_usage/1",
        "part_usage/background",
        "validation/top1",
    }
    assert expected <= set(events.Tags()["scalars"])
    assert [image.step for image in events.Images("parts")] == [7, 14]
    assert (finished / "parts.png").exists()


def test_evaluating_a_run_repeats_its_scores(finished, pdisco):
    scores = json.loads(pdisco("evaluate", finished, "--data=creatures", "--json"))
    assert scores == pytest.approx(json.loads((finished / "metrics.json").read_text()))
    held_out = json.loads(pdisco("evaluate", finished, "--data=creatures", "--split=validation", "--json"))
    assert (held_out["images"], held_out["top1"]) == (16, history_of(finished)[-1]["validation/top1"])


def test_an_interrupted_run_resumes_to_the_same_bits(command, finished, tmp_path, monkeypatch, refusal):
    original, resumed = Monitor.step_done, []

    def interrupt(self, step, logged):
        original(self, step, logged)
        resumed.append(step)
        if resumed == [*range(1, 12)]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Monitor, "step_done", interrupt)
    assert cli.main([*command, f"--workdir={tmp_path}"]) == 130
    assert "has not finished" in refusal("evaluate", tmp_path, "--data=creatures")
    assert cli.main([*command, f"--workdir={tmp_path}", "--config.data.threads=3"]) == 0
    assert resumed[11:] == [10, 11, 12, 13, 14]
    assert weights_of(tmp_path) == weights_of(finished)
    assert history_of(tmp_path) == history_of(finished)


def test_a_run_refuses_other_settings_and_another_backbone(command, finished, tmp_path, refusal):
    again = [*command, f"--workdir={finished}"]
    assert "model.num_parts was 3 and is now 4" in refusal(*again, "--config.model.num_parts=4")
    tensors = tiny_backbone_tensors()
    save_file(tensors | {"norm.bias": tensors["norm.bias"] + 1}, tmp_path / "other.safetensors")
    assert "its backbone differs" in refusal(*again, f"--config.model.backbone={tmp_path}/other.safetensors")


def test_a_run_allows_other_devices_and_moved_data_but_not_other_images(command, tmp_path, pdisco, refusal):
    again = [*command, "--workdir", tmp_path / "run", *as_flags({"train.batch_size": 4, "train.epochs": 1})]
    pdisco(*again, "--data", write_cub(tmp_path / "cub"))
    moved = shutil.move(tmp_path / "cub", tmp_path / "moved")
    before = load_file(tmp_path / "run/model/model.safetensors")
    shutil.rmtree(tmp_path / "run/model")
    pdisco(*again, "--data", moved, "--config.train.num_devices=2", "--config.train.remat=true")
    np.testing.assert_equal(load_file(tmp_path / "run/model/model.safetensors"), before)
    (moved / "images/001.Bird_1/11.jpg").write_bytes(jpeg(99))
    assert "its training set differs; changed: 001.Bird_1/11.jpg" in refusal(*again, "--data", moved)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.data.dir=absent", "no data folder absent"),
        ("--config.model.num_part=4", "Unknown config key model.num_part. Did you mean model.num_parts?"),
        ("--config.data.image_size=100", "no multiple of 14: try 98"),
        ("--config.train.num_devices=3", "3 devices cannot share a batch of 16"),
        ("--config.train.num_devices=5", "JAX sees 4"),
        ("--config.train.batch_size=6", "multiple of train.group_size"),
        ("--config.train.batch_size=256", "only 112 training images"),
        ("--config.train.epochs=two", "must be a whole number"),
        ("--config.model.num_parts=0", "must be above 0"),
        ("--config.model.precision=half", "Choose from auto, bfloat16, float32"),
        ("--config.model.backbone=absent.safetensors", "no file absent.safetensors"),
        ("--config=cub:quick", "no variant 'quick'"),
        ("--config=cube", "no config cube"),
        ("--epochs=3", "unrecognized arguments"),
    ],
)
def test_a_mistake_is_one_line_before_any_compiling(command, tmp_path, refusal, monkeypatch, flag, message):
    monkeypatch.setattr(jax, "jit", None)
    assert message in refusal(*command, f"--workdir={tmp_path / 'run'}", flag)
    assert not (tmp_path / "run").exists()


def test_running_out_of_device_memory_names_the_cure(command, refusal, monkeypatch):
    monkeypatch.setattr(
        "pdisco_jax.workflows.train.train", lambda *_: float(jax.numpy.ones((2**25,) * 2)[0, 0])
    )
    assert "ran out of memory. Close other programs" in refusal(*command)

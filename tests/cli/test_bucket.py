"""Data and runs in a bucket. The real clients talk to `tests.bucket`, in processes of their own."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.numpy

from tests.bucket import NAME, Bucket
from tests.helpers import TINY, as_flags, assert_trees_close, tiny_settings
from tests.layouts import jpeg, write, write_cub

RUN = f"gs://{NAME}/run"


@pytest.fixture
def bucket():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        yield bucket
        bucket.shutdown()


@pytest.fixture
def start(bucket):
    started = []

    def one(*words, program=("-m", "tests.bucket")):
        own = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        command = [sys.executable, *program, *map(str, words)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment, root = os.environ | own | bucket.environment, Path(__file__).parents[2]
        started.append(subprocess.Popen(command, env=environment, cwd=root, text=True, **pipes))
        return started[-1]

    yield one
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, err
    return out, err


@pytest.mark.slow
def test_a_run_cut_off_with_half_a_model_ends_as_on_a_disk(bucket, start, tmp_path, pdisco):
    cub = write_cub(tmp_path / "data/cub")
    for image in list(cub.glob("images/*/*")):  # beside the data set, where only an absolute path leads
        write(tmp_path / "data/segmentations" / image.parent.name / f"{image.stem}.png", jpeg(mode="L"))
    small = {"train.batch_size": 4, "train.group_size": 2, "train.num_devices": 1, "train.review_every": 1}
    train = ["train", "--config=cub:fast", *as_flags(tiny_settings(tmp_path) | small)]
    pdisco(*train, "--data", cub, "--workdir", tmp_path / "run")
    train += ["--data", bucket.fill("data", tmp_path / "data") + "/cub", "--workdir", RUN]

    bucket.refuses = lambda method, name: (method, name) == ("POST", "run/model/config.json") and 403
    finish(start(*train), status=1)
    assert [name for name in bucket.objects if "/model/" in name] == ["run/model/model.safetensors"]
    bucket.refuses, bucket["run/.lock"] = lambda *_: None, b"as a kill leaves it"
    log = finish(start(*train))[1]
    assert "Waiting up to" in log
    assert "Resuming after step 4" in log

    def same(name, read):
        return read(bucket[f"run/{name}"]), read((tmp_path / "run" / name).read_bytes())

    assert_trees_close(*same("model/model.safetensors", safetensors.numpy.load), 1e-5)
    assert len(set(same("model/config.json", bytes))) == 1
    scores, expected = same("metrics.json", json.loads)
    assert "foreground_iou" in scores
    assert scores == pytest.approx(expected, abs=0.01)
    assert len(set(same("history.jsonl", lambda text: text.count(b"\n")))) == 1
    assert any(b"loss/total" in bucket[name] for name in bucket.objects if "tfevents" in name)
    assert {name.split("/")[2] for name in bucket.objects if "/checkpoints/" in name} == {"4"}
    assert "run/.lock" not in bucket.objects


def test_a_live_lease_keeps_a_run_out_and_a_lost_one_stops_its_holder(bucket, start, tmp_path):
    hold = (
        "from etils import epath; from pdisco_jax.runtime import buckets; buckets._BETWEEN_RENEWALS = 0.2\n"
        f"with buckets.lease(epath.Path('{RUN}')): print(flush=True); input()"
    )
    holder = start(program=("-c", hold))
    holder.stdout.readline()
    for seed in range(6):
        write(tmp_path / f"photos/{'ab'[seed % 2]}/{seed}.jpg", jpeg(seed))
    data = ["--data", bucket.fill("photos", tmp_path / "photos"), "--workdir", RUN]
    second = start("train", "--config=folder", *as_flags(tiny_settings(tmp_path)), *data)
    assert "Another run is using" in finish(second, status=1)[1].splitlines()[-1]

    bucket["run/.lock"] = b"another"
    assert holder.wait(timeout=10) == 1
    assert "lost its hold" in holder.stderr.read()
    assert bucket["run/.lock"] == b"another"


def test_a_bucket_that_refuses_gives_one_line(bucket, start):
    bucket.refuses = lambda *_: 401
    log = finish(start("evaluate", TINY, "--data", f"gs://{NAME}/cub"), status=1)[1]
    assert log.startswith("error: Cloud Storage refused")
    assert len(log.splitlines()) == 1


@pytest.mark.parametrize("address", ["s3://birds/run", "gs://"])
def test_other_addresses_are_refused(refusal, address):
    assert "gs://BUCKET/FOLDER" in refusal("train", "--config=demo", "--workdir", address)

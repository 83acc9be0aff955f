import io
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax.data.images.photos import Decoded, open_photo
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.dataset_passes import results_of
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import batching, devices
from pdisco_jax.weights.loading import load_model
from tests.helpers import DATA, assert_close
from tests.layouts import jpeg, write

PHOTOS = sorted(DATA.glob("format_2/photos/*/*.png"))


@pytest.fixture(scope="module")
def runner():
    return Runner(load_model(str(DATA / "format_2/model")), devices.make_mesh(1), batch_size=4)


def test_a_stream_of_photos_and_a_data_set_give_the_same_objects(runner):
    examples = pdisco_jax.dataset(PHOTOS).train
    for streamed, shared in zip(runner.stream(PHOTOS), results_of(runner, examples, ""), strict=True):
        assert (len(streamed.objects), streamed.main.crop) == (1, shared.main.crop)
        assert_close(streamed.main.maps, shared.main.maps, 1e-5)


def test_only_whole_batches_reach_the_devices(runner, monkeypatch):
    calls, real = [], batching.compile_program
    monkeypatch.setattr(batching, "compile_program", lambda x, mesh: calls.append(x) or real(x, mesh))
    results = list(runner.stream(PHOTOS, whole=True))
    assert (calls.count(programs.localize), calls.count(programs.segment), len(calls)) == (2, 2, 4)
    with jax.transfer_guard("disallow_explicit"):
        large = results[0].example.image.decode().resize((1500, 1200))
        assert results[0].mask(large).getbbox()


@pytest.mark.parametrize(("count", "size"), [(1, 8), (8, 8), (9, 16)])
def test_a_few_photos_are_not_padded_to_a_large_batch(runner, monkeypatch, count, size):
    sizes, real = [], devices.place
    large = Runner(runner.model, runner.batcher.mesh, batch_size=16)
    expected = next(runner.stream(PHOTOS)).main.maps
    monkeypatch.setattr(devices, "place", lambda x, *how: sizes.append(len(x["image"])) or real(x, *how))
    for result in large.stream(PHOTOS[:1] * count):
        assert_close(result.main.maps, expected, 1e-4)
    assert sizes == [size, size]


def test_a_photo_gives_the_same_pixels_in_whatever_form_it_waits(runner, tmp_path):
    write(path := tmp_path / "photo.jpg", jpeg(size=(200, 150)))
    forms = [open_photo(path, 56, most_bytes) for most_bytes in (10**6, 10**5, 0)]
    assert [isinstance(photo, Decoded) for photo in forms] == [True, False, False]
    assert forms[0].decode(56).tobytes() == forms[1].decode(56).tobytes() == forms[2].decode(56).tobytes()
    path.unlink()
    assert forms[1].decode().size == (200, 150)
    with pytest.raises(pdisco_jax.UserError, match="Cannot read"):
        forms[2].decode()


PREDICT_AS_ON_A_GPU_HOST = """
import sys
from pdisco_jax.runtime import hardware
hardware.CORES = 16
from pdisco_jax import cli
from pdisco_jax.pipeline import runner
runner.choose_batch_size = lambda *_: 248
assert cli.main(["predict", *sys.argv[1:]]) == 0
# `ru_maxrss` would count the process that started this one.
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_large_photos_take_under_2_gb_with_an_accelerators_batch_and_cores(tmp_path):
    drawing = np.asarray(Image.open(PHOTOS[0]).convert("RGB").resize((6000, 4000)))
    grain = np.random.default_rng(0).integers(16, size=drawing.shape, dtype=np.uint8)
    Image.fromarray(drawing // 16 * 16 + grain).save(file := io.BytesIO(), "JPEG", quality=97)
    write(tmp_path / "photos/0.jpg", file.getvalue())
    assert 260 * len(file.getvalue()) > 2e9  # so that holding the files alone would be too much
    for number in range(1, 260):
        (tmp_path / f"photos/{number}.jpg").hardlink_to(tmp_path / "photos/0.jpg")
    words = [DATA / "format_2/model", tmp_path / "photos", "--out", tmp_path / "out"]
    printed = subprocess.check_output([sys.executable, "-c", PREDICT_AS_ON_A_GPU_HOST, *words], text=True)
    assert int(printed.split()[-1]) < 2e9

"""The feature cache, with a tiny backbone."""

import dataclasses
import os

import numpy as np
import pytest

from pdisco_jax import UserError
from pdisco_jax.backbones.base import within
from pdisco_jax.data.dataset import Example, numbered
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.data.views import View
from pdisco_jax.discovery import settings
from pdisco_jax.masks import crf
from pdisco_jax.pipeline.encoder import Encoder, Encoding, trace_extras
from pdisco_jax.pipeline.features import FeatureCache
from pdisco_jax.runtime.batching import Batcher
from pdisco_jax.runtime.devices import make_mesh
from tests.helpers import tiny_method
from tests.layouts import jpeg

PLAIN, DRAWN = Encoding(View(56)), Encoding(View(56, augmentation="turn"), count=2)


def examples_of(*seeds):
    return numbered([Example(str(n), None, ImageFile(str(n), lambda n=n: jpeg(n))) for n in seeds])


EXAMPLES = examples_of(0, 1, 2, 3, 4)


class CountingEncoder(Encoder):
    encoded = 0

    def encode(self, examples, encoding):
        self.encoded += len(examples)
        return super().encode(examples, encoding)


@pytest.fixture(scope="module")
def tiny():
    method, params = tiny_method("cub:fast")
    return method, within("backbone", params)


@pytest.fixture
def new_cache(tiny, tmp_path, monkeypatch):
    """Makes the cache of a new run. All share one folder, which starts empty."""
    monkeypatch.setenv("PDISCO_CACHE", str(tmp_path / "cache"))

    def make(memory=1e9, method=tiny[0], params=tiny[1]):
        return FeatureCache(
            CountingEncoder(method, params, Batcher(make_mesh(1), 4), with_colours=True), memory
        )

    return make


def stored(cache, examples=EXAMPLES, encoding=PLAIN):
    """The features, and how many examples had to be encoded for them."""
    cache.store(examples, encoding, "examples")
    return list(cache.get_or_encode(examples, encoding)), cache.encoder.encoded


def test_features_are_reused_until_the_photo_its_view_or_the_weights_change(new_cache, tiny):
    first, encoded = stored(new_cache())
    assert encoded == 5
    np.testing.assert_equal(stored(new_cache(), EXAMPLES[::-1]), (first[::-1], 0))
    assert stored(new_cache(), examples_of(0, 1, 2, 3, 9))[1] == 1
    assert stored(new_cache(), [dataclasses.replace(EXAMPLES[0], region=(0, 0, 0.5, 1))])[1] == 1
    assert stored(new_cache(), encoding=dataclasses.replace(PLAIN, noisy=True))[1] == 5
    assert (
        stored(new_cache(params=tiny[1] | {"backbone/norm/bias": tiny[1]["backbone/norm/bias"] + 1}))[1] == 5
    )
    method, params = tiny_method("cub:fast", {"data.image_size": 70})
    assert stored(new_cache(method=method, params=params), encoding=Encoding(View(70)))[1] == 5


@pytest.mark.parametrize(("memory", "has_disk", "files"), [(0, True, 5), (1e9, False, 0), (0, False, 0)])
def test_features_are_the_same_wherever_they_are_kept(
    new_cache, tmp_path, monkeypatch, memory, has_disk, files
):
    monkeypatch.setattr(FeatureCache, "_has_room", lambda *_: has_disk)
    cache = new_cache(memory)
    np.testing.assert_equal(stored(cache), (list(new_cache().encoder.encode(EXAMPLES, PLAIN)), 5))
    assert len(list(tmp_path.glob("cache/features/*"))) == files
    assert bool(cache.with_cached_views(EXAMPLES, PLAIN)[0].cached_views) == bool(memory or has_disk)


def test_damaged_files_are_computed_again_and_the_users_own_stay(new_cache, tmp_path):
    expected = stored(new_cache())
    for n, file in enumerate(sorted((tmp_path / "cache/features").iterdir())):
        content = file.read_bytes()
        file.write_bytes(content[:-10] if n % 2 else bytes(50) + content[50:])
    (own := tmp_path / "cache/features/mine.npy").touch()
    os.utime(own, (0, 0))
    np.testing.assert_equal(stored(new_cache()), expected)
    assert own.exists()


def test_a_cache_that_cannot_be_written_is_done_without(new_cache, tmp_path):
    (tmp_path / "cache").touch()
    cache = new_cache()
    assert (stored(cache)[1], cache.probe(lambda: np.ones(3), EXAMPLES, PLAIN, b"").tolist()) == (
        5,
        [1, 1, 1],
    )


def test_drawn_views_are_never_quietly_drawn_anew(new_cache, monkeypatch):
    (first, second), *_ = stored(new_cache(), encoding=DRAWN)[0]
    assert not np.array_equal(first["tokens"], second["tokens"])
    monkeypatch.setattr(FeatureCache, "_has_room", lambda *_: False)
    with pytest.raises(UserError, match=r"lower data\.cached_views"):
        stored(new_cache(memory=0), examples_of(7), DRAWN)


@pytest.mark.parametrize(
    ("module", "name", "change"),
    [
        (settings, "FOREGROUND", {"refiner_threshold": 0.6}),
        (settings, "SAMPLING", {"ridge_shrinkage": 0.5}),
        (crf, "CRF", {"steps": 4}),
    ],
)
def test_a_probe_is_fitted_again_after_a_change_of_a_threshold(new_cache, monkeypatch, module, name, change):
    def probe(fitted, start=b""):
        return new_cache().probe(lambda: np.array([fitted]), EXAMPLES, PLAIN, start)[0]

    assert (probe(1), probe(2), probe(3, start=b"another")) == (1, 1, 3)
    monkeypatch.setattr(module, name, dataclasses.replace(getattr(module, name), **change))
    assert probe(4) == 4


def test_extra_features_are_known_by_their_program():
    def extras(config, changes=None):
        return trace_extras(*tiny_method(config, changes))

    warped = extras("cub:cached")
    assert (
        warped == extras("cub:cached") != extras("cub:cached", {"data.image_size": 70}),
        warped.is_random,
    ) == (True, True)
    assert (extras("cub:fast"), extras("prototypes_cub:rollout").is_random) == (("", False), False)

import multiprocessing
import types

import numpy as np
import pytest

from pdisco_jax.data import workers
from pdisco_jax.data.batches import read_in_order, training_batches
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.data.views import View
from tests.layouts import jpeg

EXAMPLES = [Example(str(n), n, ImageFile(str(n), lambda n=n: jpeg(n))) for n in range(11)]


def batches(steps=range(6), seed=0, threads=1):
    return list(
        training_batches(
            EXAMPLES, View(28, augmentation="turn"), batch_size=4, seed=seed, steps=steps, threads=threads
        )
    )


def rows():
    """One to three rows for each of more examples than one message of a worker holds."""

    def read(example):
        return [{"image": View(28).plain(example), "n": np.int32(n)} for n in range(1 + example.label % 3)]

    return list(read_in_order(read, EXAMPLES * 4, side=28))


def test_batches_are_the_same_for_any_thread_count_and_from_any_step():
    np.testing.assert_equal(batches(threads=5), batches())
    np.testing.assert_equal(batches(range(3, 6)), batches()[3:])


def test_processes_give_the_same_batches_and_leave_none_behind(monkeypatch):
    expected, scored = batches(), rows()
    monkeypatch.setattr(workers, "count", lambda *_: 2)
    np.testing.assert_equal(batches(threads=0), expected)
    np.testing.assert_equal(rows(), scored)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("cores", "shared_gb", "steps", "expected"),
    [(16, 64, 5000, 14), (16, 0.064, 5000, 0), (4, 64, 5000, 0), (16, 64, 10, 0)],
)
def test_processes_need_cores_shared_memory_and_a_long_run(monkeypatch, cores, shared_gb, steps, expected):
    monkeypatch.setattr(workers, "CORES", cores)
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=int(1e9 * shared_gb)))
    monkeypatch.setattr("sys.platform", "linux")
    assert workers.count(steps, 32, 3 * 518**2) == expected


def test_each_epoch_and_seed_has_its_own_order_and_no_image_twice():
    epochs = np.reshape([batch["label"] for seed in (0, 1) for batch in batches(seed=seed)], (6, 8)).tolist()
    assert all(len(set(epoch)) == 8 for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 6


def test_an_image_is_augmented_anew_in_each_epoch():
    images = [image.tobytes() for batch in batches() for image in batch["image"]]
    assert len(set(images)) == len(images)

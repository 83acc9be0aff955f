import multiprocessing
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pdisco_jax.data import workers
from pdisco_jax.data.augmentation import distort, turn_and_crop
from pdisco_jax.data.batches import evaluation_batches, training_batches
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.data.views import BoxCrop, CentreCrop, View
from tests.layouts import jpeg

EXAMPLES = [Example(str(n), n, ImageFile(str(n), lambda n=n: jpeg(n))) for n in range(11)]


def batches(steps=range(6), seed=0, threads=1):
    return list(
        training_batches(
            EXAMPLES, View(28, augmentation="turn"), batch_size=4, seed=seed, steps=steps, threads=threads
        )
    )


def test_batches_are_the_same_for_any_thread_count_and_from_any_step():
    np.testing.assert_equal(batches(threads=5), batches())
    np.testing.assert_equal(batches(range(3, 6)), batches()[3:])


def test_processes_give_the_same_batches_and_leave_none_behind(monkeypatch):
    expected, scored = batches(), list(evaluation_batches(EXAMPLES, View(28), batch_size=4))
    monkeypatch.setattr(workers, "count", lambda *_: 2)
    np.testing.assert_equal(batches(threads=0), expected)
    np.testing.assert_equal(list(evaluation_batches(EXAMPLES, View(28), batch_size=4)), scored)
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


@pytest.mark.parametrize("batch_size", [1, 4, 11, 16])
def test_evaluation_sees_each_image_once(batch_size):
    seen = evaluation_batches(EXAMPLES, View(28), batch_size=batch_size)
    assert [label for batch in seen for label in batch["label"][batch["valid"]]] == list(range(11))


@given(st.integers(20, 300), st.integers(20, 300), st.sampled_from([28, 56, 224]), st.floats(0.3, 0.7))
def test_a_keypoint_and_a_mask_follow_the_pixels_into_the_test_view(width, height, size, place):
    reach = min(width, height)
    x, y = (int(side / 2 + (place - 0.5) * reach) for side in (width, height))
    mask = np.zeros((height, width), bool)
    mask[y - reach // 5 : y + reach // 5, x - reach // 5 : x + reach // 5] = True
    crop = CentreCrop(width, height, size)
    column, row, visible = crop.keypoints(np.array([[x, y, 1.0]]))[0].astype(int)
    pixels = crop.image(Image.fromarray(mask).convert("RGB"))
    assert (visible, pixels[row, column, 0], crop.mask(mask)[row, column]) == (1, 255, True)
    assert np.mean((pixels[..., 0] > 127) == crop.mask(mask)) > 0.9


def test_augmentation_has_the_papers_ranges():
    """A red dot at the centre and a green one to its right show the shift, the turn and the scale."""
    pixels = np.zeros((200, 200, 3), np.uint8)
    pixels[96:104, 96:104, 0] = pixels[96:104, 136:144, 1] = 255
    rng, shifts, arms = np.random.default_rng(0), [], []
    for _ in range(300):
        view = turn_and_crop(Image.fromarray(pixels), 200, rng)
        red, green = (np.argwhere(view[..., channel]).mean(axis=0) @ [1j, 1] for channel in (0, 1))
        shifts.append(red - 99.5 - 99.5j)
        arms.append((green - red) / 40)
    assert np.abs(np.real(shifts)).max() == pytest.approx(40, abs=1.5)
    assert (np.abs(arms).min(), np.abs(arms).max()) == pytest.approx((0.8, 1.2), abs=0.03)
    assert np.histogram(np.angle(arms), 4, (-np.pi, np.pi))[0].min() > 50  # ±90°, flipped half the time


@given(st.lists(st.integers(-50, 150), min_size=4, max_size=4))
def test_any_box_gives_a_square_whose_mask_follows_its_pixels(box):
    mask, crop = np.arange(90) // 30 == np.arange(60)[:, None] // 30, BoxCrop(90, 60, 56, box)
    pixels = crop.image(Image.fromarray(mask).convert("RGB"))
    assert pixels.shape == (56, 56, 3)
    assert np.mean((pixels[..., 0] > 127) == crop.mask(mask)) > 0.95


def test_keypoints_go_by_the_box_as_annotated():
    keypoints = BoxCrop(90, 60, 224, (10.0, 20.0, 100.0, 40.0)).keypoints(np.array([[35, 49, 1], [5, 20, 0]]))
    assert keypoints.tolist() == [[56, 162, 1], [-11, 0, 0]]


def test_distortions_are_slight_flip_half_the_time_and_leave_no_blank():
    rng, ramp = np.random.default_rng(0), np.tile(np.linspace(50, 250, 112).astype(np.uint8), (112, 1))
    views = [distort(Image.fromarray(ramp), np.array([300, 200]), rng) for _ in range(100)]
    correlations = np.array([np.corrcoef(view.ravel(), ramp.ravel())[0, 1] for view in views])
    assert np.min(views) >= 50
    assert 0.95 < np.abs(correlations).min() < 0.995
    assert 35 < np.sum(correlations > 0) < 65

"""No copy of a training photo is scored, and distinct photos are no copies."""

import collections
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

import pdisco_jax
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.images.copies import copy_groups
from pdisco_jax.data.images.photos import Photo
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.metrics.class_order import mending_order
from tests.layouts import jpeg

EDITS = {
    "saved again": lambda x: x,
    "resized": lambda x: x.resize((150, 150)),
    "brighter": lambda x: ImageEnhance.Brightness(x).enhance(1.2),
    "grey": lambda x: x.convert("L"),
    "flipped": lambda x: x.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda x: x.transpose(Image.Transpose.ROTATE_90),
    "trimmed": lambda x: x.crop((0.05 * x.width, 0.05 * x.height, 0.95 * x.width, 0.95 * x.height)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_training_photo_is_not_scored(real_data, edit):
    photos = pdisco_jax.dataset(sorted(real_data.glob("subjects/pets/photos/train/*/*.jpg"))[::10]).train

    def edited(example):
        edit(example.image.decode()).save(file := io.BytesIO(), "JPEG", quality=60)
        return Example(example.name, None, Photo("copy", file.getvalue))

    data = Dataset("folder", (), photos[:8], test=list(map(edited, photos)))
    assert data.as_scored_for(data.training_fingerprints()).test == data.test[8:]
    assert (
        len(
            Dataset("folder", (), photos[:8], test=data.test, near_copies=False)
            .as_scored_for(data.training_fingerprints())
            .test
        )
        == 12
    )


def test_the_only_pair_in_cub20_is_one_photo_twice(real_data):
    data = pdisco_jax.dataset(real_data / "cub20")
    groups = copy_groups([example.image for example in (*data.train, *data.test)])
    assert collections.Counter(np.bincount(groups).tolist()) == {1: 1108, 2: 1}


def test_subjects_that_are_posed_alike_are_no_copies():
    data = pdisco_jax.dataset("creatures")
    assert len(data.without_copies_of(data.training_fingerprints()).test) == 64


def test_twins_stay_on_one_side_and_the_held_out_share_is_kept():
    twins = [
        Example(str(n), n % 2, Photo("", jpeg(n, size).__bytes__))
        for n in range(20)
        for size in ((80, 60), (120, 90))
    ]
    data = Dataset("folder", ("a", "b"), twins).with_held_out(0.2)
    assert len(data.validation) == 8
    assert not {x.name for x in data.train} & {x.name for x in data.validation}


def test_all_damaged_photos_are_named_at_once():
    with pytest.raises(pdisco_jax.UserError, match=r"3 images cannot be used: 0, 2, 3\."):
        require_readable(
            [Photo(str(n), x.__bytes__) for n, x in enumerate([b"", jpeg(), jpeg()[:700], b"text"])]
        )


def test_another_class_order_is_noticed_and_a_weak_model_is_not_blamed_on_one():
    rng = np.random.default_rng(0)
    for count, each in [(2, 20), (10, 6), (200, 2)]:
        labels, order = np.repeat(np.arange(count), each), np.roll(np.arange(count), 1)
        assert np.array_equal(order[mending_order(order[labels], labels, count)], np.arange(count))
        assert mending_order(labels, labels, count) is None
        assert all(mending_order(rng.permutation(labels), labels, count) is None for _ in range(10))


def camera_trap(seed):
    """Another animal in each frame, at one of nine fixed cameras."""
    rng = np.random.default_rng(seed)
    cells = np.random.default_rng(seed % 9).integers(40, 200, (24, 24, 3), np.uint8)
    frame, (x, y) = (
        Image.fromarray(cells).resize((320, 240), Image.Resampling.BICUBIC),
        rng.integers(10, 180, 2),
    )
    colour = [(230, 60, 30), (20, 40, 220), (240, 230, 40)][rng.integers(3)]
    ImageDraw.Draw(frame).ellipse((x, y, x + 44, y + 32), colour)
    return frame


def saved(image, quality=90):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Example("", None, Photo("frame", file.getvalue))


def test_a_fixed_cameras_frames_are_no_copies_and_a_frame_saved_again_is_one():
    train, test = ([saved(camera_trap(seed)) for seed in range(start, start + 60)] for start in (0, 60))
    data = Dataset("folder", (), train, test=[*test, saved(camera_trap(5).resize((240, 180)), 70)])
    assert data.without_copies_of(data.training_fingerprints()).test == test
    groups = copy_groups([example.image for example in (*data.train, *data.test)])
    assert (len(set(groups)), groups[5]) == (120, groups[-1])

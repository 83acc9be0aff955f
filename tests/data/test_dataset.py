import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.runtime.errors import UserError
from tests.layouts import jpeg


def dataset_of(sizes, content=b""):
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    train = [
        Example(str(n), label, ImageFile("", (content or jpeg(n)).__bytes__))
        for n, label in enumerate(labels)
    ]
    return Dataset("drawn", tuple("abcdef"[: len(sizes)]), train)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(0.01, 0.99))
def test_a_held_out_split_is_stratified_and_leaves_every_class_in_training(sizes, fraction):
    whole = dataset_of(sizes)
    dataset = whole.with_held_out(fraction)
    held = collections.Counter(example.label for example in dataset.validation)
    assert sorted([*dataset.train, *dataset.validation], key=lambda x: int(x.name)) == whole.train
    for label, size in enumerate(sizes):
        assert abs(held[label] - fraction * size) < 1
        assert min(size - 1, 1) <= held[label] < size
    assert whole.with_held_out(fraction) == dataset


def test_a_copy_of_a_training_image_is_not_held_out():
    assert dataset_of([4, 4], content=jpeg()).with_held_out(0.5).validation == []


def test_classes_are_matched_by_name():
    dataset = dataset_of([1, 2]).with_classes(["z", "b", "a"])
    assert [example.label for example in dataset.train] == [2, 1, 1]
    with pytest.raises(UserError, match="does not know the data's classes b"):
        dataset_of([1, 2]).with_classes(["a", "c"])


def test_the_fingerprint_follows_labels_and_pixels():
    variants = dataset_of([1, 2]), dataset_of([1, 2]), dataset_of([2, 1]), dataset_of([1, 2], jpeg(9))
    assert len({dataset.fingerprint() for dataset in variants}) == 3


@pytest.mark.parametrize("content", [b"", b"some text", jpeg()[:700]], ids=["empty", "text", "truncated"])
def test_a_damaged_image_is_named(content):
    with pytest.raises(UserError, match=r"Cannot read birds/a.jpg"):
        ImageFile("birds/a.jpg", lambda: content).decode()

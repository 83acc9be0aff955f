import jax
import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

from pdisco_jax.masks.pixels import label_pixels
from pdisco_jax.metrics.agreement import Agreement
from pdisco_jax.metrics.classification import Accuracy
from pdisco_jax.metrics.entropy import MapEntropy
from pdisco_jax.metrics.keypoints import Landmarks
from tests.helpers import scores_of


def test_accuracies_are_scikit_learns():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(120, 8)), rng.integers(8, size=120)
    scores = scores_of(map(Accuracy.of, np.split(logits, 3), np.split(labels, 3)))
    expected = {f"top{k}": 100 * top_k_accuracy_score(labels, logits, k=k) for k in (1, 5)}
    expected["class_mean_top1"] = 100 * balanced_accuracy_score(labels, logits.argmax(-1))
    assert scores == pytest.approx(expected)


def test_a_keypoint_reads_its_pixel_of_the_enlarged_maps():
    rng = np.random.default_rng(0)
    maps, points = rng.random((6, 4, 4, 3), np.float32), rng.uniform(0, 56, (6, 5, 2))
    visible = rng.random((6, 5)) < 0.7
    state = Agreement.at_keypoints(
        label_pixels(jax.numpy.asarray(maps), (56, 56)), np.dstack([points, visible]), 2
    )

    found, expected = jax.image.resize(maps, (6, 56, 56, 3), "linear").argmax(-1), np.zeros((5, 3))
    for image, point in np.argwhere(visible):
        x, y = points[image, point].astype(int)
        expected[point, (found[image, y, x] + 1) % 3] += 1
    np.testing.assert_array_equal(state.counts, expected)


def test_keypoint_error_is_the_distance_in_box_sizes():
    def landmarks(seed, offset):
        cells = np.random.default_rng(seed).integers(4, size=(20, 2))
        maps = np.zeros((20, 4, 4, 2), np.float32)
        maps[np.arange(20), cells[:, 1], cells[:, 0], 0] = 1
        keypoints = np.column_stack([14 * cells + offset, np.ones(20)])[:, None]
        boxes = np.tile([3.0, 1, 50, 50], (20, 1))
        return jax.device_get(Landmarks.of(maps, keypoints, boxes, 56))

    assert landmarks(1, [5, 7]).error(landmarks(0, [2, 3])) == pytest.approx({"keypoint_error": 10}, abs=1e-3)


def test_map_entropy_is_in_nats():
    maps = np.stack([np.full((2, 2, 4), 0.25), np.tile([1.0, 0, 0, 0], (2, 2, 1))])
    assert MapEntropy.of(maps).compute() == pytest.approx({"map_entropy": np.log(4) / 2})

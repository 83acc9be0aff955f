import numpy as np
import pytest
from PIL import Image

from pdisco_jax.data.augmentation import distort, turn_and_crop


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


def test_distortions_are_slight_flip_half_the_time_and_leave_no_blank():
    rng, ramp = np.random.default_rng(0), np.tile(np.linspace(50, 250, 112).astype(np.uint8), (112, 1))
    views = [distort(Image.fromarray(ramp), np.array([300, 200]), rng) for _ in range(100)]
    correlations = np.array([np.corrcoef(view.ravel(), ramp.ravel())[0, 1] for view in views])
    assert np.min(views) >= 50
    assert 0.95 < np.abs(correlations).min() < 0.995
    assert 35 < np.sum(correlations > 0) < 65

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pdisco_jax.data.crops import BoxCrop, CentreCrop, SlidingCrop
from pdisco_jax.data.images.photos import Decoded
from tests.helpers import assert_close


@given(st.integers(20, 300), st.integers(20, 300), st.sampled_from([28, 56, 224]), st.floats(0.3, 0.7))
def test_a_keypoint_and_a_mask_follow_the_pixels_into_the_test_view(width, height, size, place):
    reach = min(width, height)
    x, y = (int(side / 2 + (place - 0.5) * reach) for side in (width, height))
    mask = np.zeros((height, width), bool)
    mask[y - reach // 5 : y + reach // 5, x - reach // 5 : x + reach // 5] = True
    crop = CentreCrop((width, height), size)
    column, row, visible = crop.keypoints(np.array([[x, y, 1.0]]))[0].astype(int)
    (pixels,) = crop.pixels(Decoded(Image.fromarray(mask).convert("RGB")))
    assert (visible, pixels[row, column, 0], crop.mask(mask)[row, column]) == (1, 255, True)
    assert np.mean((pixels[..., 0] > 127) == crop.mask(mask)) > 0.9


@given(st.lists(st.integers(-50, 150), min_size=4, max_size=4))
def test_any_box_gives_a_square_whose_mask_follows_its_pixels(box):
    mask, crop = np.arange(90) // 30 == np.arange(60)[:, None] // 30, BoxCrop((90, 60), 56, box)
    (pixels,) = crop.pixels(Decoded(Image.fromarray(mask).convert("RGB")))
    assert pixels.shape == (56, 56, 3)
    assert np.mean((pixels[..., 0] > 127) == crop.mask(mask)) > 0.95


def test_keypoints_go_by_the_box_as_annotated():
    keypoints = BoxCrop((90, 60), 224, (10.0, 20.0, 100.0, 40.0)).keypoints(
        np.array([[35, 49, 1], [5, 20, 0]])
    )
    assert keypoints.tolist() == [[56, 162, 1], [-11, 0, 0]]


@given(st.integers(56, 900), st.booleans())
def test_joined_windows_put_everything_where_it_is_in_the_photo(length, is_wide):
    """Maps that are the windows' own pixels must join into the photo again."""
    ramps = np.stack([*np.meshgrid(np.linspace(0, 255, length), np.linspace(0, 255, 56))] * 2, axis=-1)[
        ..., :3
    ]
    photo = Image.fromarray(np.round(ramps if is_wide else ramps.swapaxes(0, 1)).astype(np.uint8))
    crop = SlidingCrop(photo.size, 56)
    joined, _ = crop.join(
        np.stack([np.asarray(Image.fromarray(x).reduce(4)) for x in crop.pixels(Decoded(photo))])
    )
    assert_close(joined, np.asarray(photo.resize(joined.shape[1::-1], Image.Resampling.BOX)), 6)
    assert min(joined.shape[:2]) == 14

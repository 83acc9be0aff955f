import numpy as np
from PIL import Image

from pdisco_jax.data.images.colours import oklab, part_colours
from pdisco_jax.masks.pixels import coloured
from pdisco_jax.report.overlays import overlay


def test_fifty_colours_are_distinct_and_do_not_depend_on_k():
    looks = oklab(part_colours(50))
    assert np.sort(np.linalg.norm(looks[:, None] - looks, axis=-1))[:, 1].min() > 0.07  # 0.02 is just visible
    np.testing.assert_array_equal(part_colours(5), part_colours(50)[:5])


def test_an_overlay_has_its_masks_colours_and_leaves_the_background_alone():
    mask = coloured(
        Image.fromarray(np.array([[2, 0]], np.uint8)).resize((400, 200), Image.Resampling.NEAREST), 2
    )
    drawn = overlay(Image.new("RGB", (400, 200), (0, 0, 4)), mask)
    assert (mask.getpixel((5, 5)), mask.getpixel((350, 5)), drawn.getpixel((350, 5))) == (2, 0, (0, 0, 4))
    np.testing.assert_allclose(drawn.getpixel((5, 5)), 0.62 * part_colours(2)[1], atol=1)

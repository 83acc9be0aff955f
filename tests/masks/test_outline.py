import jax
import numpy as np
from PIL import Image, ImageDraw

from pdisco_jax.masks.crf import foreground_logits
from pdisco_jax.masks.upsampling import upsample_foreground
from tests.helpers import iou


def disc(side):
    image = Image.new("RGB", (side, side), (150, 200, 240))
    ImageDraw.Draw(image).circle((0.47 * side, 0.52 * side), 0.27 * side, fill=(120, 60, 20))
    return image, np.asarray(image)[..., 2] < 100


def test_an_outline_sheds_the_halo_of_its_patches():
    image, inside = disc(112)
    touched = inside.reshape(16, 7, 16, 7).any(axis=(1, 3))
    logits = jax.jit(foreground_logits)(touched[None] - 0.5, np.asarray(image, np.float32)[None])[0]
    assert iou(touched.repeat(7, 0).repeat(7, 1), inside) < 0.85
    assert iou(np.asarray(logits) > 0, inside) > 0.97


def test_an_outline_follows_edges_finer_than_its_own_pixels():
    image, inside = disc(900)
    coarse = np.asarray(Image.fromarray(inside.astype(np.float32)).resize((56, 56), Image.Resampling.BOX))
    enlarged = np.asarray(Image.fromarray(coarse).resize(image.size, Image.Resampling.BILINEAR)) > 0.5
    assert 4 * np.sum(
        (np.asarray(upsample_foreground(coarse, image, (0, 0, 900, 900))) > 0) != inside
    ) < np.sum(enlarged != inside)


def test_an_object_near_the_border_gets_no_tab_and_one_that_it_cuts_keeps_its_pixels():
    def outline(right_edge, **options):
        image = Image.new("RGB", (112, 112), (215, 213, 205))
        ImageDraw.Draw(image).ellipse((20, 20, right_edge, 92), fill=(120, 60, 20))
        inside = np.asarray(image)[..., 2] < 100
        touched = inside.reshape(16, 7, 16, 7).any(axis=(1, 3))
        colours = np.asarray(image, np.float32)[None]
        return np.asarray(foreground_logits(touched[None] - 0.4, colours, **options)[0]) > 0, inside

    for right_edge in (105, 107, 109):
        assert outline(right_edge, fades_at_border=False)[0][:, -1].any()
        assert not outline(right_edge)[0][:, -1].any()
    found, inside = outline(140)
    assert found[:, -1][inside[:, -1]].all()

"""The one rule that gives each pixel its part: 0 is the background, and the parts count from 1."""

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.crops import Size
from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.masks.upsampling import Box, upsample_foreground
from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.resampling import AnyArray

FINEST = 1024  # pixels along the longer side. Maps hold no finer detail between parts


def assign_parts(maps: AnyArray, is_refined: bool, foreground: AnyArray | None = None) -> AnyArray:
    """The rule itself: a pixel of the foreground takes its likeliest part, and the first wins a tie.

    A refiner decides the foreground apart from the parts, so there it is wherever the background is under a
    half. A head's own background competes with each part, as in the papers.

    Args:
      maps: `[..., K + 1, rows, columns]`, with the background last.
      is_refined: whether a refiner made them.
      foreground: the refiner's foreground, if it is known more finely than the maps hold it.

    Returns:
      A uint8 mask of `[..., rows, columns]`.
    """
    parts, background = maps[..., :-1, :, :], maps[..., -1, :, :]
    likeliest = parts.max(axis=-3)
    if foreground is None:
        foreground = background < 0.5 if is_refined else background <= likeliest
    if isinstance(parts, np.ndarray):
        # Two maxima over a leading axis are several times faster than an argmax.
        count = parts.shape[-3]
        ranks = np.arange(count, 0, -1, dtype=np.uint8)[:, None, None]
        numbers = np.uint8(count + 1) - ((parts == likeliest[..., None, :, :]) * ranks).max(axis=-3)
        return numbers * foreground
    return jax.numpy.where(foreground, parts.argmax(axis=-3) + 1, 0).astype(np.uint8)


def label_pixels(
    maps: AnyArray, size: Size, is_refined: bool = False, align_corners: bool = False
) -> AnyArray:
    """Masks of this width and height, from maps of `[..., rows, columns, K + 1]`."""
    rows, columns = maps.shape[-3:-1]
    down = resampling.bilinear(rows, size[1], align_corners)
    across = resampling.bilinear(columns, size[0], align_corners)
    with jax.default_matmul_precision("highest"):
        enlarged = down @ maps.__array_namespace__().moveaxis(maps, -1, -3) @ across.T
    return assign_parts(enlarged, is_refined)


def draw_parts(
    mask: Image.Image,
    maps: Float[np.ndarray, "rows columns channels"],
    is_refined: bool,
    photo: Image.Image,
    box: Box,
) -> None:
    """Draws one object's parts into a photo's mask.

    Args:
      mask: of the photo's size. It is changed in place.
      maps: the object's parts, and then the background.
      is_refined: whether a refiner made the maps. The outline then follows the photo's own edges.
      photo: in RGB.
      box: what the maps cover.
    """
    size = box[2] - box[0], box[3] - box[1]
    foreground = None
    if is_refined:
        foreground = upsample_foreground(1 - maps[..., -1], photo, box)
        maps = maps * (np.arange(maps.shape[-1]) < maps.shape[-1] - 1)  # Every pixel then gets a part.
    # Only the parts that win somewhere are enlarged, so the cost does not grow with K.
    channels = np.union1d(maps.argmax(axis=-1), maps.shape[-1] - 1)
    if len(channels) > 1:
        labels = label_pixels(maps[..., channels], fitted(size, FINEST), is_refined)
        numbers = np.append(0, channels[:-1] + 1).astype(np.uint8)[labels]
        mask.paste(Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST), box[:2], foreground)


def whole_pixels(edges: AnyArray) -> AnyArray:
    """A box's edges, rounded. They often lie on a half, which float32 and float64 must round alike."""
    xp = edges.__array_namespace__()
    return xp.round(xp.round(128 * edges) / 128)


def coloured(mask: Image.Image, num_parts: int) -> Image.Image:
    """The mask as an indexed image in the parts' colours."""
    mask.putpalette(bytes(3) + part_colours(num_parts).tobytes())
    return mask


def fitted(size: Size, longest: int) -> Size:
    """The size, shrunk if its longer side exceeds `longest`."""
    scale = min(longest / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

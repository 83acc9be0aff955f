"""Confirms that two photos with like hashes are one, by looking where they differ most.

A hash sees a whole photo, so it pairs a fixed camera's frames, which differ only where the animal is.
"""

import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.images.perceptual_hash import TRIMS

Thumbnail = Float[np.ndarray, "side side 3"]

_SIDE = 64
_SLACK = 1  # pixels by which the two may be out of line. Trims are tried in steps, and get twice that
_PATCH = 3  # pixels along the side of the smallest difference that counts
_MOST_DIFFERENCE = 20  # of 255, over such a patch. Saving, resizing and retouching leave under half of it


def thumbnail(image: Image.Image) -> Image.Image:
    """Fine enough to be framed again."""
    return image.resize((2 * _SIDE,) * 2, Image.Resampling.BOX)


def are_one_photo(first: Image.Image, frame: int, second: Image.Image) -> bool:
    """Whether two `thumbnail`s show the same everywhere, but for their tone.

    Args:
      first: of the photo whose hashes were sought.
      frame: which of those hashes was nearest, and so how that photo has to be trimmed or turned.
      second: of the photo that has the hash.
    """
    one, other = _framed(first, frame), _framed(second, 0)
    slack = 2 * _SLACK if 0 < frame < len(TRIMS) else _SLACK
    if min(np.ptp(x, axis=-1).max() for x in (one, other)) < 8:  # One may be a grey copy.
        one, other = (x @ np.array([[0.299], [0.587], [0.114]], np.float32) for x in (one, other))
    # A brightened copy may be clipped, so that only its original explains it, and not the reverse.
    return any(_greatest_difference(*pair, slack) < _MOST_DIFFERENCE for pair in ((one, other), (other, one)))


def _framed(image: Image.Image, frame: int) -> Thumbnail:
    """In the frames and the order of `perceptual_hashes`."""
    margin = image.width // 8
    padded = Image.fromarray(np.pad(np.asarray(image), ((margin,) * 2, (margin,) * 2, (0, 0)), mode="edge"))
    top, bottom, left, right = image.width * TRIMS[frame if frame < len(TRIMS) else 0]
    end = margin + image.width
    box = margin + left, margin + top, end - right, end - bottom
    pixels = np.asarray(padded.resize((_SIDE,) * 2, Image.Resampling.BILINEAR, box), np.float32)
    turn = max(frame - len(TRIMS) + 1, 0)
    pixels = pixels.swapaxes(0, 1) if turn & 4 else pixels
    return pixels[:: -1 if turn & 1 else 1, :: -1 if turn & 2 else 1]


def _greatest_difference(source: Thumbnail, target: Thumbnail, slack: int) -> float:
    """Over any patch, once the source has the target's tone, and each pixel may move by `slack`."""
    from scipy import ndimage

    toned = np.dstack([_with_tone_of(source[..., n], target[..., n]) for n in range(source.shape[-1])])
    window = 2 * slack + 1, 2 * slack + 1, 1

    def beyond(values: Thumbnail, other: Thumbnail) -> Thumbnail:
        return np.maximum(
            values - ndimage.maximum_filter(other, window), ndimage.minimum_filter(other, window) - values
        )

    differences = np.maximum(beyond(toned, target), beyond(target, toned)).max(axis=-1).clip(0)
    inner = 2 * slack  # Along the borders, one may show what was trimmed from the other.
    return float(ndimage.uniform_filter(differences, _PATCH)[inner:-inner, inner:-inner].max())


def _with_tone_of(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """By the gain and the offset that match their quartiles, which a small object does not move."""
    (low, middle, high), (target_low, target_middle, target_high) = np.quantile(
        [source, target], [0.25, 0.5, 0.75], axis=(1, 2)
    ).T
    gain = (target_high - target_low + 4) / (high - low + 4)
    return ((source - middle) * gain + target_middle).clip(0, 255)

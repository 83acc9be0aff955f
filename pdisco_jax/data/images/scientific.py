"""Images from microscopes and other instruments: any TIFF layout, and any depth, as 8-bit pictures."""

import io
import math

import numpy as np
from PIL import ExifTags, Image

from pdisco_jax.data.images.files import check_size

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_tiff(encoded: bytes) -> Image.Image | None:
    """A grey or RGB TIFF. None leaves palettes, inks and other colour spaces to Pillow."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(encoded)) as file:
        series, page = file.series[0], file.series[0].keyframe
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            return None
        check_size(page.imagewidth, page.imagelength)
        planes = {
            axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YX"
        }
        count = math.prod(planes.values())
        has_alpha = count in (2, 4) and "S" in planes and any(page.extrasamples)
        are_channels = planes.keys() <= set("SC") or planes == {"Q": 3}  # Q is an axis with no name
        if count > 1 and not (are_channels and len(planes) == 1 and count <= 3 + has_alpha):
            shape = " x ".join(f"{size} {axis}" for axis, size in planes.items())
            raise ValueError(f"it is a stack of {shape}; save one plane, or up to three channels")
        values = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
        image = as_8_bits(values.reshape(*values.shape[:2], count), has_alpha)
        image.info["icc_profile"] = page.iccprofile
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return image


def read_deep_png(encoded: bytes, header: Image.Image) -> Image.Image:
    """A PNG of 16 bits a channel, of which Pillow would keep the top 8."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(encoded))
    image = as_8_bits(values, has_alpha=values.shape[2] % 2 == 0)
    image.info = {key: header.info[key] for key in ("exif", "icc_profile") if key in header.info}
    return image


def as_8_bits(values: np.ndarray, has_alpha: bool = False) -> Image.Image:
    """A picture of [height, width, channels] values. Two channels show as red and green."""
    channels = [_scaled(x) for x in (np.split(values, [-1], axis=2) if has_alpha else [values])]
    pixels = np.dstack(
        channels + [np.zeros_like(channels[0][..., :1])] * (values.shape[2] == 2 and not has_alpha)
    )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _scaled(values: np.ndarray) -> np.ndarray:
    """White is the least power of 4 above the values, since sensors leave a file's top bits unused."""
    if values.dtype == np.uint8:
        return values
    is_real, values = values.dtype.kind in "fb", np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = -_highest(-values), _highest(values)
    black = low if low < -0.1 * high else 0  # slight undershoot is noise
    span = max((high - black) * 0.9 if is_real else high - black + 1, 1e-12 if is_real else 256)
    white = 4.0 ** math.ceil(math.log2(span) / 2)
    return ((values - black) * (256 / white)).clip(0, 255).astype(np.uint8)


def _highest(values: np.ndarray) -> float:
    """The highest level that a whole square of four pixels reaches, which a hot pixel cannot raise."""
    if min(values.shape[:2]) > 1:
        values = np.minimum(values[1:], values[:-1])
        values = np.minimum(values[:, 1:], values[:, :-1])
    return float(values.max())

"""Images from microscopes, scanners and other instruments: any TIFF layout, and any depth."""

import dataclasses
import io
import math
import re
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image

from pdisco_jax.data.images.files import check_size
from pdisco_jax.data.images.intensity import Intensity, Scale, Values, levels_of, to_8_bits

if TYPE_CHECKING:
    import tifffile

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
LookupTables = UInt8[np.ndarray, "channels 3 256"]  # the colour of each level of each channel

_MASK_PAGE = 4  # in a TIFF page's subfile type


@dataclasses.dataclass(frozen=True)
class RawImage:
    """An image's values as stored, with what its file says about showing them.

    Attributes:
      values: one, two or three channels, and then any alpha.
      has_alpha: whether the last channel is that.
      info: for Pillow: any `icc_profile` and `exif`.
      white: the value of white, if the file settles it.
      lookup_tables: if the channels have colours of their own.
    """

    values: Values
    has_alpha: bool = False
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    white: float | None = None
    lookup_tables: LookupTables | None = None

    @property
    def levels(self) -> Scale | None:
        """Its darkest and brightest levels, if it needs a set's scale to be shown."""
        return levels_of(self._colours) if self._stated_white is None else None

    def picture(self, intensity: Intensity, origin: str) -> Image.Image:
        """In 8 bits. Two channels with no colours of their own show as red and green."""
        white = self._stated_white
        pixels = (
            to_8_bits(self._colours, intensity, origin) if white is None else _up_to(self._colours, white)
        )
        if self.lookup_tables is not None:
            layers = [table.T[pixels[..., n]] for n, table in enumerate(self.lookup_tables)]
            pixels = np.sum(layers, axis=0, dtype=np.uint16).clip(max=255).astype(np.uint8)
        if pixels.shape[2] == 2:
            pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
        if self.has_alpha:
            alpha = self.values[..., -1:]
            pixels = np.dstack([pixels, _up_to(alpha, max(alpha.max(), 1))])
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.info.update(self.info.items())
        return image

    @property
    def _colours(self) -> Values:
        return self.values[..., :-1] if self.has_alpha else self.values

    @property
    def _stated_white(self) -> float | None:
        """A colour profile describes a type's whole range, and 8 bits always use theirs."""
        if self.white is None and (self.info.get("icc_profile") or self.values.dtype in (np.uint8, bool)):
            return _white_of(self.values.dtype)
        return self.white


def read_tiff(encoded: bytes) -> RawImage | Image.Image:
    """A TIFF's main image, and not its preview. Palettes, inks and other colour spaces are left to Pillow."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(encoded)) as file:
        series = _main_series(file)
        page, kinds = series.keyframe, tifffile.PHOTOMETRIC
        check_size(page.imagewidth, page.imagelength)
        planes = {
            axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YX"
        }
        if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
            if planes.keys() - {"S"}:
                raise _stack_of(planes)
            image = Image.open(io.BytesIO(encoded))
            image.seek(page.index)
            return image

        count = math.prod(planes.values())
        has_alpha = count in (2, 4) and "S" in planes and any(page.extrasamples)
        are_channels = planes.keys() <= set("SC") or planes == {"Q": 3}  # Q is an axis with no name
        if count > 1 and not (are_channels and len(planes) == 1 and count <= 3 + has_alpha):
            raise _stack_of(planes)
        values = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
        values = values.reshape(*values.shape[:2], count)

        if (
            "GDAL_NODATA" in page.tags and values.dtype != np.uint8
        ):  # a value that marks what was not measured
            values = np.where(values == page.nodata, 0, values)

        if has_alpha and page.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA:
            values = _unpremultiplied(values)

        white = None
        if values.dtype.kind == "u" and page.bitspersample != 8 * values.itemsize:  # packed, as 12 bits are
            white = 2**page.bitspersample - 1
        if page.photometric == kinds.MINISWHITE:
            white, values = white or _white_of(values.dtype), values.copy()
            values[..., 0] = white - values[..., 0]
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        info = {"icc_profile": page.iccprofile, "exif": exif.tobytes()}
        tables = _lookup_tables(file, count) if "C" in planes else None
        return RawImage(values, has_alpha, info, white, tables)


def is_deep_png(encoded: bytes, header: Image.Image) -> bool:
    return header.format == "PNG" and encoded[24] == 16  # the depth, in its header


def read_deep_png(encoded: bytes, header: Image.Image) -> RawImage:
    """A PNG of 16 bits a channel, of which Pillow would keep the top 8."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(encoded))
    info: dict[str, Any] = {key: header.info[key] for key in ("exif", "icc_profile") if key in header.info}
    states_its_colours = "srgb" in header.info  # which stands for a profile
    return RawImage(
        values, values.shape[2] % 2 == 0, info, _white_of(values.dtype) if states_its_colours else None
    )


def is_deep(image: object) -> bool:
    """Whether it is a PIL image of integers or floats."""
    return isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))


def of_deep_image(image: Image.Image) -> RawImage | None:
    """The values of a PIL image of integers or floats, or None if it has 8 bits."""
    if not is_deep(image):
        return None
    # Pillow stretches a PGM file from the maximum that it states, unless that is the type's own.
    is_stretched = image.format == "PPM" and any(x.codec_name != "raw" for x in getattr(image, "tile", ()))
    values = np.asarray(image)[..., None]  # first, since Pillow turns a TIFF upright as it loads
    info = {"exif": image.getexif().tobytes(), "icc_profile": image.info.get("icc_profile")}
    return RawImage(values, info=info, white=2**16 - 1 if is_stretched else None)


def _main_series(file: "tifffile.TiffFile") -> "tifffile.TiffPageSeries":
    """The largest. Previews, a pyramid's other levels and a slide's label are smaller."""
    import tifffile

    raw = (tifffile.PHOTOMETRIC.CFA, tifffile.PHOTOMETRIC.LINEAR_RAW)
    if file.is_dng or any(series.keyframe.photometric in raw for series in file.series):
        raise ValueError("it is a camera's raw file; develop it, and save it as TIFF or JPEG")
    pictures = [series for series in file.series if not series.keyframe.subfiletype & _MASK_PAGE]
    areas = [series.keyframe.imagewidth * series.keyframe.imagelength for series in pictures]
    if areas.count(max(areas)) > 1:
        raise _stack_of({"pages": areas.count(max(areas))})
    return pictures[areas.index(max(areas))]


def _stack_of(planes: dict[str, int]) -> ValueError:
    shape = " x ".join(f"{size} {axis}" for axis, size in planes.items())
    return ValueError(f"it is a stack of {shape}; save one plane, or up to three channels")


def _lookup_tables(file: "tifffile.TiffFile", channels: int) -> LookupTables | None:
    """The channels' colours as ImageJ or OME gives them, unless they are all grey."""
    tables = np.reshape((file.imagej_metadata or {}).get("LUTs", ()), (-1, 3, 256))
    if codes := re.findall(r'<(?:\w+:)?Channel [^>]*\bColor="(-?\d+)"', file.ome_metadata or ""):
        colours = np.array([list((int(code) % 2**32).to_bytes(4))[:3] for code in codes])
        tables = np.round(colours[..., None] * np.arange(256) / 255)
    is_grey = (tables == tables[:, :1]).all()
    return tables.astype(np.uint8) if len(tables) == channels and not is_grey else None


def _unpremultiplied(values: Values) -> Values:
    """For colours that were stored multiplied by their alpha, which is the last channel."""
    alpha, opaque = values[..., -1:], max(values[..., -1].max(), 1)
    colours = values[..., :-1] * (opaque / np.where(alpha > 0, alpha, opaque).astype(np.float32))
    if values.dtype.kind != "f":
        colours = colours.round().clip(max=_white_of(values.dtype))
    return np.dstack([colours.astype(values.dtype), alpha])


def _white_of(dtype: np.dtype) -> float:
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def _up_to(values: Values, white: float) -> UInt8[np.ndarray, "height width channels"]:
    if values.dtype == np.uint8 and white == 255:
        return values
    return np.round(np.nan_to_num(values.astype(np.float32)).clip(0, white) * (255 / white)).astype(np.uint8)

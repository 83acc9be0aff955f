"""Users' own photos, read as a viewer shows them."""

import contextlib
import copy
import dataclasses
import functools
import io
import logging
import math
import os
from collections.abc import Iterable
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageCms

from pdisco_jax.data.images import scientific
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS, ImageFile
from pdisco_jax.data.images.intensity import Intensity, Scale, scale_for
from pdisco_jax.data.images.scientific import RawImage
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.threads import in_threads

log = logging.getLogger(__name__)

Source = str | os.PathLike | Image.Image | np.ndarray

MAX_ASPECT = 50
BYTES_PER_PIXEL = 4  # as Pillow holds RGB
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE = (255, 255, 255, 255)
_NEVER_DEEP = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".heic", ".heif", ".hif", ".avif")
_PIXELS_OF_A_SCAN = 2 * 10**7  # reserved for a file whose size is not known yet


@dataclasses.dataclass(frozen=True)
class Photo(ImageFile):
    """A user's photo, read as a viewer shows it. If it is a deep image, it is shown with this `intensity`."""

    intensity: Intensity = None

    def with_intensity(self, intensity: Intensity) -> Self:
        """A copy that remembers what this one has read."""
        photo = copy.copy(self)
        vars(photo)["intensity"] = intensity
        return photo

    def levels(self) -> Scale | None:
        """Its darkest and brightest levels, if it is a deep image that needs a set's scale."""
        with self._naming_faults():
            stored = self._as_stored(self.read())
            return stored.levels if isinstance(stored, RawImage) else None

    def decode(self, at_least: int | None = None) -> Image.Image:
        with self.open() as image:
            if at_least:  # JPEG can decode at a half, a quarter or an eighth, for a fraction of the cost
                image.draft(None, (2 * at_least,) * 2)
            return as_shown(image, self.origin)

    def _size_of(self, image: Image.Image) -> tuple[int, int]:
        return shown_size(image)

    def _opened(self, encoded: bytes) -> Image.Image:
        stored = self._as_stored(encoded)
        return stored.picture(self.intensity, self.origin) if isinstance(stored, RawImage) else stored

    def _as_stored(self, encoded: bytes) -> RawImage | Image.Image:
        _read_heic_too()  # here, since a worker process gets photos that were made elsewhere
        if encoded.startswith(scientific.TIFF_STARTS):
            return scientific.read_tiff(encoded)
        image = super()._opened(encoded)
        if scientific.is_deep_png(encoded, image):
            return scientific.read_deep_png(encoded, image)
        return scientific.of_deep_image(image) or image


class Decoded(ImageFile):
    """A photo that is in memory already."""

    def __init__(self, image: Image.Image) -> None:
        vars(self)["image"] = image

    def decode(self, at_least: int | None = None) -> Image.Image:
        return vars(self)["image"]

    def size(self) -> tuple[int, int]:
        return self.decode().size


def open_photo(source: Source, side: int, most_bytes: int, intensity: Intensity = None) -> ImageFile:
    """A photo that will be read several times, in the quickest form that fits in `most_bytes` of memory.

    Args:
      source: a file, or an image that is in memory already and so stays there.
      side: the smallest size at which it will be decoded. Every form then gives the same pixels.
      most_bytes: a photo is kept decoded if that fits, else as its file's bytes, else as its path.
      intensity: for a deep image.
    """
    if not isinstance(source, str | os.PathLike):
        shown = as_shown(as_image(source), "An image", intensity)
        return Decoded(shown.copy())  # The caller may reuse its own.
    path = as_path(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {source} ({error.strerror}).") from error
    photo = Photo(os.fspath(source), functools.partial(bytes, content), intensity)
    if BYTES_PER_PIXEL * math.prod(photo.size()) <= most_bytes:
        image = photo.decode(side)
        if image.size == photo.size():
            return Decoded(image)
    if len(content) > most_bytes:
        vars(photo)["read"] = path.read_bytes
    return photo


def scale_of(sources: Iterable[Source | ImageFile]) -> Scale | None:
    """One scale for all the deep images among these, or None if none needs one. It is logged."""

    def levels_in(source: Photo | Image.Image) -> Scale | None:
        with DECODED_PIXELS.reserve(_PIXELS_OF_A_SCAN):
            if isinstance(source, Image.Image):
                raw = scientific.of_deep_image(source)
                return raw.levels if raw else None
            try:
                return source.levels()
            except UserError:  # A damaged file is named when it is decoded.
                return None

    candidates: list[Photo | Image.Image] = []
    for source in sources:
        if isinstance(source, Image.Image) and scientific.is_deep(source):
            settled(source)
            candidates.append(source)
        elif isinstance(source, Photo) and not source.origin.lower().endswith(_NEVER_DEEP):
            candidates.append(source)
        elif isinstance(source, str | os.PathLike) and not os.fspath(source).lower().endswith(_NEVER_DEEP):
            candidates.append(Photo.at(as_path(source)))
    if not candidates:
        return None
    each = with_progress(in_threads(levels_in, candidates, THREADS), "Checking depths", len(candidates))
    levels = [x for x in each if x]
    if scale := scale_for(levels):
        log.info("In %d deep images, %g is black and %g is white.", len(levels), scale.black, scale.white)
    return scale


@functools.cache
def _read_heic_too() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def as_image(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    array = np.asarray(source)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"An image is a {array.dtype} array of shape {array.shape}. "
            "Give paths, PIL images, or uint8 arrays of shape [height, width, 3]."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def settled(source: Source) -> Source:
    """Loads a PIL image, which Pillow does lazily and threads must not do at once."""
    if isinstance(source, Image.Image):
        source.load()
        source.getexif()
    return source


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def shown_size(image: Image.Image) -> tuple[int, int]:
    if image.format == "TIFF":
        image.load()  # Pillow turns a TIFF upright as it loads
    width, height = image.size
    return (height, width) if _orientation(image) in (5, 6, 7, 8) else image.size


def as_shown(image: Image.Image, origin: str, intensity: Intensity = None) -> Image.Image:
    """Upright, in 8-bit sRGB, and on white where it is transparent."""
    if not 0 < max(image.size) <= MAX_ASPECT * min(image.size):
        raise UserError(f"{origin} is {image.width} x {image.height}. Crop it to {MAX_ASPECT}:1 or less.")
    image.load()
    if raw := scientific.of_deep_image(image):
        image = raw.picture(intensity, origin)
    # ImageOps.exif_transpose also rewrites the other tags, and fails where a camera has mistyped one.
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile:
        image = _in_srgb(image, profile)
    return image if image.mode == "RGB" else image.convert("RGB")  # which would copy it


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    with contextlib.suppress(ImageCms.PyCMSError):  # Viewers, too, ignore a profile that does not fit.
        return ImageCms.applyTransform(image, _to_srgb(profile, image.mode)) or image
    return image


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")

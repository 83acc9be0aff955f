"""What every reader gives. Pixels and masks are read only when they are asked for."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.errors import UserError

SPLITS = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Example:
    """Annotations are in the stored image's pixels."""

    name: str
    label: int
    image: Callable[[], Image.Image]  # RGB
    box: Sequence[float] | None = None  # x, y, width, height
    keypoints: np.ndarray | None = None  # a row of x, y, visible for each
    foreground: Callable[[], np.ndarray] | None = None  # boolean
    part_labels: Callable[[], np.ndarray] | None = None  # a category for each pixel


@dataclasses.dataclass(frozen=True)
class Dataset:
    layout: str
    class_names: tuple[str, ...]
    train: Sequence[Example] = ()
    validation: Sequence[Example] = ()
    test: Sequence[Example] = ()
    num_part_labels: int = 0  # the background is the last of them

    def split(self, name: str) -> Sequence[Example]:
        if not (examples := getattr(self, name)):
            raise UserError(f"This {self.layout} data has no {name} images. Check that it is unpacked whole.")
        return examples

    def fingerprint(self) -> str:
        """Tells one training set from another, wherever its folder lies."""
        listing = [self.class_names, [(example.name, example.label) for example in self.train]]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def decode_image(encoded: bytes, name: str, mode: str = "RGB") -> Image.Image:
    """Ignores EXIF orientation, since annotations refer to the stored pixels."""
    try:
        return Image.open(io.BytesIO(encoded)).convert(mode)
    except OSError as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"Cannot read {name} ({reason}). Restore it from its source.") from error


def read_image(path: epath.Path, mode: str = "RGB") -> Image.Image:
    return decode_image(path.read_bytes(), str(path), mode)


def require_files(paths: Sequence[epath.Path], listed_in: epath.Path) -> None:
    if missing := [path for path in paths if not path.exists()]:
        others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(f"{listed_in} names {missing[0]}, which is missing{others}. Unpack the data again.")

"""Thumbnails of the training images that prototypes stand for, which a run keeps outside its model."""

import base64
import dataclasses
import io
from collections.abc import Mapping
from typing import Self

import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import json_bytes, read_json

EXEMPLARS_FILE = "training_thumbnails.json"
THUMBNAIL = 168  # pixels

_NOTE = (
    "This file holds thumbnails and names of training photos, for explanations. The model works without it."
)


@dataclasses.dataclass(frozen=True)
class Exemplar:
    source: str  # the training image's name
    x: float  # of the patch, as shares of the thumbnail
    y: float
    jpeg: str  # in base 64

    @classmethod
    def of(cls, pixels: np.ndarray, source: str, place: tuple[float, float]) -> Self:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=85)
        return cls(source, *place, base64.b64encode(file.getvalue()).decode())

    def image(self) -> Image.Image:
        return ImageFile(f"the thumbnail of {self.source}", lambda: base64.b64decode(self.jpeg)).decode()


Exemplars = Mapping[tuple[int, int], Exemplar]  # by class and part, both from 0


def encode_exemplars(exemplars: Exemplars) -> bytes:
    rows = [{"class": label, "part": part, **dataclasses.asdict(x)} for (label, part), x in exemplars.items()]
    return json_bytes({"note": _NOTE, "prototypes": rows})


def read_exemplars(folder: epath.Path) -> Exemplars:
    if not (path := folder / EXEMPLARS_FILE).exists():
        return {}
    try:
        rows = read_json(path)["prototypes"]
        keys = [(row.pop("class"), row.pop("part")) for row in rows]
        return {key: Exemplar(**row) for key, row in zip(keys, rows, strict=True)}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not list thumbnails ({error}). Restore it, or remove it.") from error

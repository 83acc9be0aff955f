"""The `config.json` of a model folder, in today's format. Its types are checked strictly as it is read."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pdisco_jax.data.images.intensity import Intensity

Positive = Annotated[float, Field(gt=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class Preprocessing(_Strict):
    image_size: int
    framing: Literal["centre", "box"]
    second_look: bool  # whether it has a localiser and a refiner
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    intensity: Intensity


class StoredParts(_Strict):
    names: tuple[str, ...]
    merged: tuple[Annotated[int, Field(ge=0)], ...]
    taught: bool  # If so, the refiner has no probe.
    follow_edges: bool


class StoredCalibration(_Strict):
    temperature: Positive
    most_distance: float | None
    most_doubt: float | None


class Description(_Strict):
    format_version: int
    method: str
    backbone: dict[str, Any]  # its `kind`, and the fields of that family's `Spec`
    head: dict[str, Any]  # the fields of the method's `Head`
    preprocessing: Preprocessing
    class_names: tuple[str, ...] | None
    parts: StoredParts
    trust: StoredCalibration
    trained_on: str  # fingerprints, with spaces between

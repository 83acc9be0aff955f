"""What `predict` returns."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from pdisco_jax.methods.head import contributions_of
from pdisco_jax.pipeline.calibration import Calibration
from pdisco_jax.report import overlays
from pdisco_jax.report.overlays import PICTURED
from pdisco_jax.runtime.errors import UserError


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction:
    """Parts are numbered from 1, as in pictures and masks: part k is index k - 1 of an array."""

    class_names: tuple[str, ...]
    part_names: tuple[str, ...]
    part_maps: Float[np.ndarray, "images grid grid channels"]  # over `boxes`; the background is last
    concepts: Float[np.ndarray, "images concepts"]  # probabilities, for the model's `concept_names`
    boxes: Float[np.ndarray, "images 4"]  # left, top, right and bottom, in the upright photo's pixels
    embeddings: Float[np.ndarray, "images parts width"]  # unit mean tokens; NaN where a part does not show
    flags: list[tuple[str, ...]]  # empty when all is well
    masks: list[Image.Image] | None  # of each whole photo, at its own size, if they were asked for
    pixels: Int[np.ndarray, "images parts"] | None  # in those masks
    colours: Float[np.ndarray, "images parts 3"] | None  # their means, in sRGB from 0 to 255
    _part_logits: Float[np.ndarray, "images parts classes"] | None
    _calibration: Calibration
    _tiles: list[overlays.Tile]  # the first few crops, for `picture`

    @property
    def part_logits(self) -> Float[np.ndarray, "images parts classes"]:
        """Each part's logits, whose mean over the parts is `logits`."""
        if self._part_logits is None:
            raise UserError("This model finds parts and has no classifier. Use part_maps or masks.")
        return self._part_logits

    @property
    def contributions(self) -> Float[np.ndarray, "images parts classes"]:
        """Each part's share of the logits, whose sum over the parts is `logits`."""
        return contributions_of(self.part_logits)

    @property
    def logits(self) -> Float[np.ndarray, "images classes"]:
        return self.contributions.sum(axis=1)

    @property
    def probabilities(self) -> Float[np.ndarray, "images classes"]:
        return self._calibration.probabilities(self.logits)

    @property
    def labels(self) -> list[str]:
        return [self.class_names[index] for index in self.logits.argmax(axis=-1)]

    def without(self, *parts: int) -> Self:
        """The prediction with these parts' contributions taken out, as part dropout does in training."""
        numbers = np.arange(1, self.part_logits.shape[1] + 1)
        if unknown := [part for part in parts if part not in numbers]:
            raise UserError(f"There is no part {unknown[0]}. They are numbered from 1 to {len(numbers)}.")
        return dataclasses.replace(self, _part_logits=self.part_logits * ~np.isin(numbers, parts)[:, None])

    def picture(self) -> Image.Image:
        """The first eight images above their parts. A notebook shows this."""
        return overlays.contact_sheet(self._tiles, self.part_names)

    def __len__(self) -> int:
        return len(self.part_maps)

    def __repr__(self) -> str:
        if self._part_logits is None:
            return f"Prediction(the parts of {len(self)} images)"
        shown = [f"{x} {row.max():.0%}" for x, row in zip(self.labels, self.probabilities, strict=True)]
        if len(shown) > PICTURED:
            shown[PICTURED:] = ["..."]
        return f"Prediction({', '.join(shown)})"

    def _repr_png_(self) -> bytes | None:
        return overlays.encoded(self.picture(), "PNG") if len(self) else None

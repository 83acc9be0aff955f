"""Why a model with prototypes chose a class: "this patch looks like that patch of that training image"."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.methods.head import Head, Outputs
from pdisco_jax.metrics.activations import REACH, SIDE, peak_of
from pdisco_jax.pipeline.exemplars import THUMBNAIL, Exemplars
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.report.overlays import INK, font

_CONCEPTS = 5
_GAP, _LINE = 6, 22


class Evidence(NamedTuple):
    """What speaks for one image's predicted class."""

    label: int
    activations: Float[np.ndarray, "grid grid parts"]
    scores: Float[np.ndarray, " parts"]  # they add up to the logit
    rival: int  # the true class in a mistake, or else the runner-up
    leads: Float[np.ndarray, " parts"]  # each part's score less its score for the rival
    concepts: dict[str, float]  # those seen that add most to it


def rivalry(outputs: Outputs, truth: int | None) -> tuple[int, Float[np.ndarray, " parts"]]:
    """One image's rival class, and how much each part adds to the predicted class's lead over it."""
    order = np.argsort(-np.asarray(outputs.logits), kind="stable")
    contributions = np.asarray(outputs.contributions)
    best, second = int(order[0]), int(order[:2][-1])
    rival = second if truth is None or truth == best else truth
    return rival, contributions[:, best] - contributions[:, rival]


@dataclasses.dataclass(frozen=True)
class Explainer:
    head: Head
    part_names: Sequence[str]
    class_names: Sequence[str]
    exemplars: Exemplars = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: PartModel) -> Self:
        class_names = model.class_names or model.names_for(())
        return cls(model.network.head, model.part_names, class_names, model.exemplars or {})

    def evidence(self, outputs: Outputs, truth: int | None = None) -> Evidence | None:
        """The evidence in one image's outputs, if the head has prototypes."""
        if outputs.activations is None or outputs.logits is None:
            return None
        label, concepts = int(outputs.logits.argmax()), {}
        if outputs.concepts is not None:
            added = np.where(np.asarray(outputs.concepts) > 0, np.asarray(outputs.concept_scores), 0)
            strongest = np.argsort(-added)[:_CONCEPTS]
            concepts = {self.head.concepts[n]: float(added[n]) for n in strongest if added[n] > 0}
        scores = np.array(outputs.contributions[:, label])
        return Evidence(label, np.array(outputs.activations), scores, *rivalry(outputs, truth), concepts)

    def picture(self, view: Image.Image, evidence: Evidence) -> Image.Image:
        """A row for each prototype: its training patch, that patch's image, its activation, its score."""
        view, step = view.resize((THUMBNAIL,) * 2, Image.Resampling.BILINEAR), THUMBNAIL + _GAP
        headings = (
            ["Prototype", "Its training image", "Activation here"] if self.exemplars else ["Activation here"]
        )
        parts, right = len(evidence.scores), len(headings) * step
        bottom, names = _LINE + parts * step, self.class_names
        lines = [
            f"{names[evidence.label]}, and not {names[evidence.rival]}",
            f"Decided most by {self.part_names[int(evidence.leads.argmax())]}",
            *(f"{score:+.2f}  {name}" for name, score in evidence.concepts.items()),
        ]
        width = max(right + 130, *(round(font(14).getlength(line)) + _GAP for line in lines))
        sheet = Image.new("RGB", (width, bottom + _LINE * len(lines)), "white")
        draw = ImageDraw.Draw(sheet)
        for column, heading in enumerate([*headings, "Score"]):
            draw.text((column * step, 2), heading, INK, font(14))

        for part, colour in enumerate(map(tuple, part_colours(parts).tolist())):
            top = _LINE + part * step
            if exemplar := self.exemplars.get((evidence.label, part)):
                source, box = exemplar.image(), _box_round(exemplar.x, exemplar.y)
                sheet.paste(source.resize(source.size, Image.Resampling.BICUBIC, box), (0, top))
                sheet.paste(_framed(source, box, colour), (step, top))
            sheet.paste(_lit(view, evidence.activations[..., part], colour), (right - step, top))
            score, lead = evidence.scores[part], evidence.leads[part]
            text = f"{self.part_names[part]}\n{score:+.2f}\n{lead:+.2f} on the rival"
            draw.multiline_text((right, top + THUMBNAIL // 2), text, INK, font(14), "lm")
        for row, line in enumerate(lines):
            draw.text((0, bottom + row * _LINE), line, INK, font(14))
        return sheet


def _box_round(x: float, y: float) -> tuple[float, float, float, float]:
    """The metrics' box, moved to lie inside the thumbnail."""
    side = 2 * REACH * THUMBNAIL / SIDE
    left, top = np.clip(np.array([x, y]) * THUMBNAIL - side / 2, 0, THUMBNAIL - side).tolist()
    return left, top, left + side, top + side


def _framed(
    image: Image.Image, box: tuple[float, float, float, float], colour: tuple[int, ...]
) -> Image.Image:
    ImageDraw.Draw(image).rectangle(box, outline=colour, width=2)
    return image


def _lit(view: Image.Image, activation: np.ndarray, colour: tuple[int, ...]) -> Image.Image:
    """The image in grey, tinted where the prototype is active."""
    strength = ((activation - activation.min()) / (np.ptp(activation) or 1)) ** 3
    tint = Image.fromarray((200 * strength).astype(np.uint8)).resize(view.size, Image.Resampling.BICUBIC)
    grey = view.convert("L").point(lambda x: 70 + x * 2 // 3).convert("RGB")
    tinted = Image.composite(Image.new("RGB", view.size, colour), grey, tint)
    return _framed(tinted, _box_round(*peak_of(activation)), colour)

"""What a report keeps from a pass over a split. Its size does not grow with the split's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import softmax

from pdisco_jax.data.dataset import Example, across_classes
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.methods.head import Outputs
from pdisco_jax.report.explanations import Evidence, Explainer
from pdisco_jax.report.overlays import TILE

MAX_IMAGES = 400
_MAX_MISTAKES = 12
_RARE = 0.02  # of the images
_COLLAPSED = 0.05  # of the maps


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    example: Example
    mask: Image.Image
    areas: np.ndarray  # each channel's share of the maps
    logits: Any  # None with no classifier
    contributions: Any  # each part's to the highest logit, less its to the true class's in a mistake
    is_wrong: bool
    evidence: Evidence | None

    @property
    def predicted(self) -> int:
        return int(self.logits.argmax())

    @property
    def probability(self) -> float:
        return float(softmax(self.logits).max())

    @property
    def margin(self) -> float:
        """How far the true class is behind the predicted one."""
        return float(self.logits.max() - self.logits[self.example.label])


class Findings:
    """Collects findings from each batch's outputs, with which it is called in the examples' order."""

    def __init__(self, examples: Sequence[Example], explainer: Explainer, framing: str = "centre") -> None:
        self.explainer, self.head, self.framing = explainer, explainer.head, framing
        self.total, self._upcoming = len(examples), iter(examples)
        self._wanted = {id(example) for example in across_classes(examples, MAX_IMAGES)}
        self.shown: list[Finding] = []
        self.mistakes: list[Finding] = []
        self.area = self.presence = np.zeros(1)  # by channel: the mean share of maps, and of images
        self.empty = 0.0  # the share of images with no object

    def __call__(self, outputs: Outputs) -> None:
        for index, example in zip(range(len(outputs.maps)), self._upcoming, strict=False):
            own = outputs.of_image(index)
            maps = np.asarray(own.maps)
            logits = None if own.logits is None else np.array(own.logits)
            areas = np.bincount(maps.argmax(-1).ravel(), minlength=maps.shape[-1]) / maps[..., 0].size
            self.area = self.area + areas / self.total
            self.empty += bool(areas[-1] > 1 - _COLLAPSED / 10) / self.total
            self.presence = self.presence + (areas > 0) / self.total
            is_wrong = logits is not None and example.label not in (None, logits.argmax())
            if not (is_wrong or id(example) in self._wanted):
                continue
            shares: Any = None if logits is None else np.array(own.contributions[:, logits.argmax()])
            if is_wrong:
                shares -= own.contributions[:, example.label]
            finding = Finding(
                example,
                photo_mask(maps, (TILE, TILE)),
                areas,
                logits,
                shares,
                is_wrong,
                self.explainer.evidence(own),
            )
            self.shown += [finding] * (id(example) in self._wanted)
            self.mistakes += [finding] * is_wrong
        self.mistakes = sorted(self.mistakes, key=lambda finding: -finding.margin)[:_MAX_MISTAKES]

    def warnings(self) -> list[str]:
        found = []
        if unused := [str(part) for part, share in enumerate(self.presence[:-1], start=1) if share < _RARE]:
            parts = f"Part {unused[0]} shows" if len(unused) == 1 else f"Parts {', '.join(unused)} show"
            found.append(f"{parts} in under {_RARE:.0%} of the images. Try fewer parts.")
        if self.head.has_background and not _COLLAPSED < (background := self.area[-1]) < 1 - _COLLAPSED / 5:
            found.append(
                f"The background has collapsed: it covers {background:.1%} of the images. "
                "Unless the photos are framed that way, try another seed or the fast recipe."
            )
        elif self.empty > _COLLAPSED:
            found.append(
                f"No object was found in {self.empty:.0%} of the images, so the foreground is doubtful."
            )
        return found

    def overview(self, count: int) -> list[Finding]:
        by_example = {id(finding.example): finding for finding in self.shown}
        return [by_example[id(x)] for x in across_classes([finding.example for finding in self.shown], count)]

    def gallery(self, part: int, count: int) -> list[Finding]:
        """Typical showings of a part, numbered from 1, taking the classes in turn."""
        showing = [finding for finding in self.shown if finding.areas[part - 1] > 0]
        areas = [finding.areas[part - 1] for finding in showing]
        typical, by_class = np.quantile(areas, 0.75) if areas else 0, dict[int | None, list[Finding]]()
        for finding in sorted(showing, key=lambda finding: abs(finding.areas[part - 1] - typical)):
            by_class.setdefault(finding.example.label, []).append(finding)
        turns = [entry for listed in by_class.values() for entry in enumerate(listed)]
        return [finding for _, finding in sorted(turns, key=lambda entry: entry[0])[:count]]

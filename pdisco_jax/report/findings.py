"""What a report keeps from a pass over a split. Its size does not grow past `MAX_IMAGES`."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pdisco_jax.data.dataset import Example, across_classes
from pdisco_jax.data.views import View
from pdisco_jax.discovery.suggestions import worth_correcting
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.methods.head import Outputs
from pdisco_jax.metrics.trust import Trust
from pdisco_jax.report.explanations import Evidence, Explainer, rivalry

MAX_IMAGES = 5000
_EXPLAINED, _CANDIDATES = 6, 512  # photos that get an explanation, and that suggestions come from
_RARE = 0.02  # of the images
_COLLAPSED = 0.05  # of the maps


class Verdict(NamedTuple):
    predicted: int
    probability: float
    rival: int  # the true class in a mistake, or else the runner-up
    leads: np.ndarray  # each part's contribution to the predicted class, less that to the rival


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    example: Example
    mask: Image.Image  # of what the model sees
    areas: np.ndarray  # each channel's share of the maps
    flags: tuple[str, ...]
    verdict: Verdict | None  # None with no classifier
    evidence: Evidence | None

    @property
    def is_wrong(self) -> bool:
        return self.verdict is not None and self.example.label not in (None, self.verdict.predicted)


@dataclasses.dataclass
class ClassRow:
    answers: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    flagged: int = 0


class Findings:
    """Collects findings from each batch's outputs, with which it is called in the examples' order."""

    def __init__(self, examples: Sequence[Example], explainer: Explainer, trust: Trust, view: View) -> None:
        self.explainer, self.head, self.trust, self.view = explainer, explainer.head, trust, view
        self.total, self._upcoming = len(examples), iter(examples)
        # Where not all fit, a fifth of the room is kept for mistakes and flagged photos.
        even = self.total if self.total <= MAX_IMAGES else MAX_IMAGES * 4 // 5
        wanted = across_classes(examples, even)
        self._wanted, self._explained, self._candidates = (
            set(map(id, across_classes(wanted, count))) for count in (even, _EXPLAINED, _CANDIDATES)
        )
        self._room, self._mask_side = MAX_IMAGES - even, 336 if self.total <= 500 else 112
        self._embeddings: dict[Finding, Any] = {}
        self.shown: list[Finding] = []
        self.suggested: list[Finding] = []
        self.by_class: dict[int, ClassRow] = collections.defaultdict(ClassRow)
        self.flagged: collections.Counter[str] = collections.Counter()
        self.area = self.presence = np.zeros(1)  # by channel: the mean share of maps, and of images

    def __call__(self, outputs: Outputs) -> None:
        for index, example in zip(range(len(outputs.maps)), self._upcoming, strict=False):
            finding = self.of(example, own := outputs.of_image(index))
            self.area = self.area + finding.areas / self.total
            self.presence = self.presence + (finding.areas > 0) / self.total
            self.flagged.update(finding.flags)
            if finding.verdict and example.label is not None:
                self.by_class[example.label].answers[finding.verdict.predicted] += 1
                self.by_class[example.label].flagged += bool(finding.flags)
            if id(example) in self._candidates:
                self._embeddings[finding] = np.array(own.summary.object)
            if id(example) in self._wanted:
                self.shown.append(finding)
            elif self._room and (finding.is_wrong or finding.flags):
                self.shown.append(finding)
                self._room -= 1

    def of(self, example: Example, outputs: Outputs) -> Finding:
        maps, verdict = np.asarray(outputs.maps), None
        areas = np.bincount(maps.argmax(-1).ravel(), minlength=maps.shape[-1]) / maps[..., 0].size
        if outputs.logits is not None:
            probabilities = self.trust.probabilities(outputs.logits)
            verdict = Verdict(
                int(probabilities.argmax()), float(probabilities.max()), *rivalry(outputs, example.label)
            )
        evidence = self.explainer.evidence(outputs, example.label) if id(example) in self._explained else None
        mask, flags = photo_mask(maps, (self._mask_side,) * 2), self.trust.flags(maps, outputs.summary)
        return Finding(example, mask, areas, flags, verdict, evidence)

    def suggest(self) -> None:
        """Chooses photos to correct from those that were scored."""
        candidates = list(self._embeddings)
        self.suggested = [candidates[n] for n in worth_correcting(np.stack(list(self._embeddings.values())))]

    def warnings(self) -> list[str]:
        found = []
        if unused := [
            x for x, share in zip(self.explainer.part_names, self.presence, strict=False) if share < _RARE
        ]:
            found.append(f"Under {_RARE:.0%} of the images show {', '.join(unused)}. Try fewer parts.")
        if self.head.has_background and not _COLLAPSED < (background := self.area[-1]) < 1 - _COLLAPSED / 5:
            found.append(
                f"The background has collapsed: it covers {background:.1%} of the images. "
                "Unless the photos are framed that way, try another seed or the fast recipe."
            )
        elif (empty := self.flagged["no_object"] / self.total) > _COLLAPSED:
            found.append(f"No object was found in {empty:.0%} of the images, so the foreground is doubtful.")
        return found

    def gallery(self, part: int, count: int) -> list[Finding]:
        """Typical showings of a part, numbered from 1, taking the classes in turn."""
        showing = [finding for finding in self.shown if finding.areas[part - 1] > 0]
        areas = [finding.areas[part - 1] for finding in showing]
        typical, by_class = np.quantile(areas, 0.75) if areas else 0, dict[int | None, list[Finding]]()
        for finding in sorted(showing, key=lambda finding: abs(finding.areas[part - 1] - typical)):
            by_class.setdefault(finding.example.label, []).append(finding)
        turns = [entry for listed in by_class.values() for entry in enumerate(listed)]
        return [finding for _, finding in sorted(turns, key=lambda entry: entry[0])[:count]]

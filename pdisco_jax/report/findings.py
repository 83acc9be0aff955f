"""What a report keeps from a pass over a split. Its size does not grow past `MAX_IMAGES`."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.dataset import Example, Region, across_classes, numbered
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS
from pdisco_jax.discovery import settings
from pdisco_jax.discovery.suggestions import select_for_labelling
from pdisco_jax.masks.pixels import fitted
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.report.explanations import Evidence, Explainer, rivalry
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.threads import in_threads

MAX_IMAGES = 5000
_EXPLAINED = 6  # photos that get an explanation
_FEW_IMAGES = 500  # up to which masks are kept large
_LARGE_MASK, _SMALL_MASK = 900, 200  # pixels along the longer side
_RARE = 0.02  # of the images
_COLLAPSED = 0.05  # of the maps


class Verdict(NamedTuple):
    predicted: int
    probability: float
    rival: int  # the true class in a mistake, or else the runner-up
    leads: np.ndarray  # each part's contribution to the predicted class, less that to the rival


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """What a report shows of one photo."""

    example: Example
    region: Region  # what the model saw, for its label
    mask: Image.Image  # the photo's, perhaps smaller, and cut down to `mask_region`
    mask_region: Region
    areas: Float[np.ndarray, " channels"]  # each part's share of `region`, and then the background's
    flags: tuple[str, ...]
    mean_token: Float[np.ndarray, " width"]  # of the object
    verdict: Verdict | None  # None with no classifier
    evidence: Evidence | None  # for a few photos, if the model has prototypes
    explanation: Image.Image | None  # its picture

    @property
    def is_wrong(self) -> bool:
        return self.verdict is not None and self.example.label not in (None, self.verdict.predicted)


@dataclasses.dataclass
class ClassRow:
    answers: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    flagged: int = 0


class Findings:
    """Counts every photo of a split, and keeps a finding for as many as a report has room for.

    Attributes:
      shown: the findings that are kept.
      suggested: those of the photos most worth correcting.
      by_class: the answers for each true class.
      flagged: how many photos have each flag.
      area: each channel's mean share of what the model sees.
      presence: the share of the photos that show each channel.
    """

    def __init__(self, examples: Sequence[Example], model: PartModel) -> None:
        self.explainer, self.head, self.total = Explainer.of(model), model.network.head, len(examples)
        self._calibration = model.calibration
        # Where not all fit, a fifth of the room is kept for mistakes and flagged photos.
        even = across_classes(
            numbered(examples), self.total if self.total <= MAX_IMAGES else MAX_IMAGES * 4 // 5
        )
        self._wanted = {example.index for example in even}
        self._explained = {example.index for example in across_classes(even, _EXPLAINED)}
        self._room = MAX_IMAGES - len(even)
        self._mask_side = _LARGE_MASK if self.total <= _FEW_IMAGES else _SMALL_MASK
        self.shown: list[Finding] = []
        self.suggested: list[Finding] = []
        self.by_class: dict[int, ClassRow] = collections.defaultdict(ClassRow)
        self.flagged: collections.Counter[str] = collections.Counter()
        self.area = np.zeros(model.num_parts + 1)
        self.presence = np.zeros(model.num_parts + 1)

    def observe(self, results: Iterable[PhotoResult]) -> Iterator[PhotoResult]:
        """Passes the split's results on, and takes note of each."""
        ahead = 2 * hosts.smallest(THREADS)
        for result, finding in in_threads(lambda x: (x, self.finding_of(x)), results, THREADS, ahead):
            label = result.example.label
            self.area += finding.areas / self.total
            self.presence += (finding.areas > 0) / self.total
            self.flagged.update(finding.flags)
            if finding.verdict and label is not None:
                self.by_class[label].answers[finding.verdict.predicted] += 1
                self.by_class[label].flagged += bool(finding.flags)
            if result.example.index in self._wanted:
                self.shown.append(finding)
            elif self._room and (finding.is_wrong or finding.flags):
                self.shown.append(finding)
                self._room -= 1
            yield result

    def finding_of(self, result: PhotoResult) -> Finding:
        example, found = result.example, result.main
        verdict = evidence = explanation = None
        if found.outputs.logits is not None:
            probabilities = self._calibration.probabilities(np.asarray(found.outputs.logits))
            rival, leads = rivalry(found.outputs, example.label)
            verdict = Verdict(int(probabilities.argmax()), float(probabilities.max()), rival, leads)
        if example.index in self._explained:
            evidence = self.explainer.evidence(found.outputs, example.label)
        if evidence:
            explanation = self.explainer.picture(result.square(), evidence)

        with DECODED_PIXELS.reserve(int(np.prod(example.image.size()))):
            size = fitted(example.image.size(), self._mask_side)
            photo = example.image.decode(at_least=-(-min(size) // 2))  # which gives twice that, or more
            mask = result.mask(photo.resize(size, Image.Resampling.BILINEAR))
        box = mask.getbbox() or (0, 0, 1, 1)
        return Finding(
            example=example,
            region=found.crop.region,
            mask=mask.crop(box),
            mask_region=tuple(np.divide(box, mask.size * 2).tolist()),
            areas=found.areas,
            flags=found.flags(self._calibration),
            mean_token=np.array(found.summary.object),
            verdict=verdict,
            evidence=evidence,
            explanation=explanation,
        )

    def suggest_from_shown(self) -> None:
        """Chooses photos to correct from those that were scored."""
        stride = -(-len(self.shown) // settings.CALIBRATION.training_images)
        candidates = self.shown[::stride]
        chosen = select_for_labelling(np.stack([finding.mean_token for finding in candidates]))
        self.suggested = [candidates[index] for index in chosen]

    def warnings(self) -> list[str]:
        found = []
        names, background = self.explainer.part_names, self.area[-1]
        if unused := [name for name, share in zip(names, self.presence[:-1], strict=True) if share < _RARE]:
            found.append(f"Under {_RARE:.0%} of the images show {', '.join(unused)}. Try fewer parts.")
        if self.head.has_background and not _COLLAPSED < background < 1 - _COLLAPSED / 5:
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
        typical = np.quantile(areas, 0.75) if areas else 0
        by_class: dict[int | None, list[Finding]] = {}
        for finding in sorted(showing, key=lambda finding: abs(finding.areas[part - 1] - typical)):
            by_class.setdefault(finding.example.label, []).append(finding)
        turns = [entry for listed in by_class.values() for entry in enumerate(listed)]
        return [finding for _, finding in sorted(turns, key=lambda entry: entry[0])[:count]]

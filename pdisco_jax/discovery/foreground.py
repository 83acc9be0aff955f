"""Fits linear probes for the foreground from many images' features, with no labels and no masks."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from pdisco_jax.data.dataset import WHOLE_PHOTO, Region
from pdisco_jax.discovery import settings
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.masks import crf
from pdisco_jax.masks.probe import Probe, foreground_scores
from pdisco_jax.runtime.batching import Batcher

Outlines = Bool[np.ndarray, "images side side"]  # the foreground at the CRF's resolution


def fit_localizer_probe(sample: Sample, regions: Sequence[Region], batcher: Batcher) -> Probe:
    """The probe for whole photos. `regions` says which tile of its photo each image is."""
    chosen = settings.FOREGROUND
    start = fit_rough_probe(sample, regions)
    return _self_train(sample, start, chosen.localizer_rounds, chosen.localizer_threshold, batcher)


def fit_refiner_probe(sample: Sample, start: Probe, batcher: Batcher) -> Probe:
    """The probe for objects' crops, from a sample of those and the localiser's probe to `start` from."""
    chosen = settings.FOREGROUND
    return _self_train(sample, start, chosen.refiner_rounds, chosen.refiner_threshold, batcher)


def fit_rough_probe(sample: Sample, regions: Sequence[Region] = ()) -> Probe:
    """A generous foreground: what the class token attends to and photographers aim at.

    `regions` says what each image is of its photo; by default, all of it.
    """
    from skimage.filters import threshold_otsu

    attention = _standardise(np.log(sample.attention), axis=1)
    centrality = -np.hypot(*_patch_places(sample, regions))
    # Both cues are wrong in many an image. What the tokens predict of them, across images, is not.
    predicted = [foreground_scores(sample.ridge(cue), sample.tokens) for cue in (attention, centrality)]
    agreed = np.minimum(*map(_standardise, predicted))
    mask = agreed > threshold_otsu(agreed.ravel(), nbins=4096)
    for _ in range(settings.FOREGROUND.rough_rounds):
        mask = foreground_scores(sample.ridge(mask), sample.tokens) > settings.FOREGROUND.rough_threshold
    return _with_threshold(sample.ridge(mask), 0.5)


def find_outlines(sample: Sample, probe: Probe, batcher: Batcher) -> Outlines:
    """A probe's foreground in each image of a sample that has colours, after the CRF."""
    assert sample.colours is not None
    scores = foreground_scores(probe, sample.grids)
    rows = [{"scores": x, "colours": colours} for x, colours in zip(scores, sample.colours, strict=True)]
    return np.stack(batcher.run(_outline, None, rows))


def suspect_foreground(sample: Sample, probe: Probe) -> str | None:
    """What is suspect about the foreground of whole photos, if anything."""
    limits = settings.WARNINGS
    scores = foreground_scores(probe, sample.tokens)
    mask = scores > 0
    on_border = np.abs(_patch_places(sample, ())).max(axis=0) > 1 - 2 / sample.side
    undecided = np.mean(np.abs(scores) < limits.undecided_score)
    if mask.mean() > limits.most_covered:
        return "covers nearly everything"
    if np.mean(~mask.any(axis=1)) > limits.most_missed:
        return f"misses over {limits.most_missed:.0%} of the photos"
    if mask[on_border].mean() > limits.most_on_borders * mask.mean():
        return "lies along the borders as much as elsewhere"
    if undecided > limits.most_undecided * min(mask.mean(), 1 - mask.mean()):
        return "has no clear edge"
    return None


def _self_train(sample: Sample, start: Probe, rounds: int, threshold: float, batcher: Batcher) -> Probe:
    """Trains a probe on its own outlines, by which it unlearns the halo round an object."""
    targets = foreground_scores(start, sample.tokens) > 0
    for _ in range(rounds):
        strict = _fit_probe(sample, targets, settings.FOREGROUND.self_training_threshold)
        targets = _soft_labels(find_outlines(sample, strict, batcher)).reshape(targets.shape)
    return _fit_probe(sample, targets, threshold)


def _fit_probe(sample: Sample, targets: Float[np.ndarray, "images patches"], threshold: float) -> Probe:
    """A ridge regression, less `threshold`, on the scale that `ForegroundSettings` describes."""
    probe = sample.ridge(targets)
    scores = foreground_scores(probe, sample.tokens)
    is_object = scores > 0.5
    if is_object.any() and not is_object.all():
        low, high = np.median(scores[~is_object]), np.median(scores[is_object])
        probe = _with_threshold(probe, low) / (high - low)
    return _with_threshold(probe, threshold)


def _with_threshold(probe: Probe, threshold: float) -> Probe:
    """The probe that scores 0 where this one scores `threshold`."""
    return np.append(probe[:-1], probe[-1] - threshold).astype(np.float32)


def _outline(_: None, batch: dict[str, Array]) -> Bool[Array, "batch side side"]:
    def outline(image: dict[str, Array]) -> Array:
        # These become targets, and a probe should not learn that an object ends at the border.
        return crf.foreground_logits(image["scores"][None], image["colours"][None], fades_at_border=False)[0]

    return jax.lax.map(outline, batch) > 0  # One image at a time stays in a CPU's cache.


def _soft_labels(outlines: Outlines) -> Float[np.ndarray, "images grid grid"]:
    """Each patch's share of the object, with thin things widened."""
    from scipy.ndimage import maximum_filter, minimum_filter

    thin, thickened = settings.FOREGROUND.thin_width, settings.FOREGROUND.thickened_width
    thick = maximum_filter(minimum_filter(outlines, thin, axes=(1, 2)), thin + 2, axes=(1, 2))
    widened = outlines | maximum_filter(outlines & ~thick, thickened, axes=(1, 2))
    patch = crf.CRF.pixels_per_patch
    grid = outlines.shape[1] // patch
    return widened.reshape(-1, grid, patch, grid, patch).mean(axis=(2, 4))


def _patch_places(sample: Sample, regions: Sequence[Region]) -> Float[np.ndarray, "2 images patches"]:
    """Each patch's x and y in its photo, from -1 to 1."""
    corners = np.reshape(regions or [WHOLE_PHOTO] * len(sample.tokens), (-1, 2, 2))
    starts, ends = corners.transpose(1, 2, 0)[..., None]
    centres = (np.indices((sample.side, sample.side))[::-1].reshape(2, 1, -1) + 0.5) / sample.side
    return 2 * (starts + centres * (ends - starts)) - 1


def _standardise(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return (values - values.mean(axis, keepdims=True)) / (values.std(axis, keepdims=True) + 1e-9)

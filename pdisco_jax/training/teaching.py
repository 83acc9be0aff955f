"""Sets the foreground and the parts from the masks that `--teach` gives."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.annotations.coloured_masks import UNLABELLED
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.discovery import foreground, taught
from pdisco_jax.discovery.foreground import Probe
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.discovery.taught import FINER, Guesses, Lessons, Linear
from pdisco_jax.masks.outline import PIXELS_PER_PATCH, SCORE_PER_LOGIT
from pdisco_jax.methods.network import FIRST_PROBE, SECOND_PROBE, Network
from pdisco_jax.runtime import resampling
from pdisco_jax.training.sampling import Survey
from pdisco_jax.weights.model import Model

log = logging.getLogger(__name__)

# The share of a taught object that its box must hold, and of that box that it fills.
_HELD, _FILLED = 0.9, 0.3
_EDGE = 1.5  # times as much change of colour across borders as within parts
_OTHERS = 96  # photos with no mask
_STRIDE = 3  # among their patches


def teach_first_look(survey: Survey, dataset: Dataset) -> None:
    """Refits the first look if it misses a taught object. Otherwise the crops, and so the cache, stay."""
    if all(map(_is_well_framed, survey.located(dataset.lessons, "taught"))):
        return
    log.info("The first look misses some taught objects, so it learns from the masks too.")
    tiles = [tile for photo in survey.tiles(dataset.lessons, "taught") for tile in photo]
    others = [
        tile for photo in survey.tiles(survey.spread(dataset.train, _OTHERS), "train") for tile in photo
    ]
    survey.probes[FIRST_PROBE] = _taught_probe(survey, tiles, others, survey.probes[FIRST_PROBE])


def teach_outline(survey: Survey, dataset: Dataset) -> None:
    lessons, others = survey.located(dataset.lessons, "taught"), survey.spread(dataset.train, _OTHERS)
    survey.probes[SECOND_PROBE] = _taught_probe(survey, lessons, others, survey.probes[SECOND_PROBE])


def taught_parts(
    survey: Survey, dataset: Dataset, network: Network, parent: Model | None
) -> tuple[Linear, bool]:
    """A classifier of patches into the taught parts and the background, and whether they follow edges."""
    names, examples = dataset.taught_parts, survey.located(dataset.lessons, "taught")
    lessons, seen = _lessons(survey, examples, len(names), flipped=False)
    others, guesses = survey.features_of(survey.spread(dataset.train, _OTHERS)), None
    if parent and parent.second_look and names[: len(parent.part_names)] == parent.part_names:
        earlier = parent.network(network.backbone.compute)
        own = {name: x for name, x in parent.params.items() if not name.startswith("backbone/")}

        def guess(sample: Sample, finer: int) -> np.ndarray:
            maps = np.asarray(jax.jit(earlier.patch_maps)(own, _grids(sample)))
            maps = np.insert(maps, [-1] * (len(names) - earlier.num_parts), 0, axis=-1)
            enlarging = resampling.bilinear(sample.side, finer * sample.side)
            return enlarging @ np.moveaxis(maps, -1, 0) @ enlarging.T

        guesses = Guesses(guess(seen, FINER), _thinned(guess(others, 1)))
    are_new = not guesses or _agreement(guesses.of_lessons, lessons.shares) < 0.5
    if are_new:  # A correction is not flipped: nothing tells whether its twin is wrong too.
        flipped, guesses = _lessons(survey, examples, len(names), flipped=True)[0], None
        sides = taught.mirrored_parts(lessons, flipped, names)
        lessons = _joined(lessons, flipped._replace(shares=flipped.shares[sides]))
    return taught.fit(lessons, _rows(others.tokens)[::_STRIDE], guesses), _follow_edges(examples, seen)


def _agreement(guessed: np.ndarray, shares: np.ndarray) -> float:
    """The share of the taught parts that was guessed right."""
    return np.minimum(guessed, shares)[:-1].sum() / shares[:-1].sum()


def _follow_edges(examples: Sequence[Example], seen: Sample) -> bool:
    """Whether colour changes much more across the borders between parts than within parts."""
    assert seen.colours is not None
    masks, across, within = np.stack([_in_region(x, seen.colours.shape[1]) for x in examples]), [], []
    for numbers, colours in ((masks, seen.colours), (masks.swapaxes(1, 2), seen.colours.swapaxes(1, 2))):
        changes = np.linalg.norm(colours[:, 3:] - colours[:, :-3], axis=-1)
        before, after = numbers[:, :-3], numbers[:, 3:]
        on_parts = (np.minimum(before, after) > 0) & (np.maximum(before, after) < UNLABELLED)
        across.append(changes[on_parts & (before != after)])
        within.append(changes[on_parts & (before == after)])
    return (
        not (borders := np.concatenate(across)).size or borders.mean() > _EDGE * np.concatenate(within).mean()
    )


def _taught_probe(
    survey: Survey, examples: Sequence[Example], others: Sequence[Example], before: Probe
) -> Probe:
    def guess(sample: Sample, finer: int) -> np.ndarray:
        assert sample.colours is not None
        inside = foreground.outlines(foreground.scores_of(before, sample.tokens), sample.colours)
        return _shares(inside.astype(np.uint8), 1, finer * sample.side)

    (plain, seen), (flipped, mirrored) = (_lessons(survey, examples, 1, flip) for flip in (False, True))
    sample = survey.features_of(others)
    guesses = Guesses(
        np.concatenate([guess(x, FINER) for x in (seen, mirrored)], 1), _thinned(guess(sample, 1))
    )
    inside, outside = taught.fit(_joined(plain, flipped), _rows(sample.tokens)[::_STRIDE], guesses)
    return SCORE_PER_LOGIT * (inside - outside)


def _lessons(
    survey: Survey, examples: Sequence[Example], parts: int, flipped: bool
) -> tuple[Lessons, Sample]:
    sample = survey.features_of(examples, flipped)
    masks = np.stack([_in_region(example, sample.side * PIXELS_PER_PATCH) for example in examples])
    masks = np.where(masks == UNLABELLED, masks, masks.clip(max=parts))
    shares = _shares(masks[:, :, ::-1] if flipped else masks, parts, FINER * sample.side)
    return Lessons(_grids(sample), shares), sample


def _joined(first: Lessons, second: Lessons) -> Lessons:
    return Lessons(
        np.concatenate([first.tokens, second.tokens]), np.concatenate([first.shares, second.shares], 1)
    )


def _in_region(example: Example, side: int) -> np.ndarray:
    assert example.taught
    mask = Image.fromarray(example.taught())
    edges = tuple(np.multiply(example.region or (0, 0, 1, 1), mask.size * 2).tolist())
    return np.asarray(mask.resize((side, side), Image.Resampling.NEAREST, edges))


def _shares(masks: np.ndarray, parts: int, side: int) -> Float[np.ndarray, "channels images side side"]:
    """Each place's share of each part, and then of the background."""
    overlaps = (
        np.kron(np.eye(side), np.ones(masks.shape[1])).reshape(side, -1, side).mean(axis=2, dtype=np.float32)
    )
    pooling = overlaps / overlaps.sum(axis=1, keepdims=True)
    return np.stack(
        [pooling @ (masks == x).astype(np.float32) @ pooling.T for x in (*range(1, parts + 1), 0)]
    )


def _grids(sample: Sample) -> np.ndarray:
    return sample.tokens.reshape(len(sample.tokens), sample.side, sample.side, -1)


def _thinned(values: np.ndarray) -> Float[np.ndarray, "channels rows"]:
    return values.reshape(len(values), -1)[:, ::_STRIDE]


def _rows(tokens: np.ndarray) -> np.ndarray:
    return tokens.reshape(-1, tokens.shape[-1])


def _is_well_framed(example: Example) -> bool:
    def on_object(region: tuple[float, ...]) -> np.ndarray:
        return np.isin(
            _in_region(dataclasses.replace(example, region=region), 256), (0, UNLABELLED), invert=True
        )

    assert example.region
    whole, crop = on_object((0, 0, 1, 1)), on_object(example.region)
    held = crop.mean() * np.prod(np.subtract(example.region[2:], example.region[:2]))
    spanned = crop.any(axis=0).mean() * crop.any(axis=1).mean()
    return not whole.any() or (held >= _HELD * whole.mean() and spanned >= _FILLED)

"""Sets the foreground and the parts from the masks that `--teach` gives."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.coloured_masks import UNLABELLED
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.discovery import foreground, taught
from pdisco_jax.discovery.foreground import Probe
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.discovery.taught import Guesses, Lessons, Linear
from pdisco_jax.masks.outline import PIXELS_PER_PATCH, SCORE_PER_LOGIT
from pdisco_jax.methods.network import FIRST_PROBE, SECOND_PROBE, Network
from pdisco_jax.training.sampling import Survey
from pdisco_jax.weights.model import Model

log = logging.getLogger(__name__)

_HELD, _FILLED = (
    0.9,
    0.3,
)  # the share of a taught object that its box must hold, and of that box that it fills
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


def taught_parts(survey: Survey, dataset: Dataset, network: Network, parent: Model | None) -> Linear:
    """A classifier of patches into the taught parts and the background."""
    names, examples = dataset.taught_parts, survey.located(dataset.lessons, "taught")
    plain, flipped = (_lessons(survey, examples, len(names), flip)[0] for flip in (False, True))
    flipped = flipped._replace(shares=flipped.shares[:, taught.mirrored_parts(plain, flipped, names)])
    others, guesses = survey.features_of(survey.spread(dataset.train, _OTHERS)), None
    lessons = _joined(plain, flipped)
    if parent and parent.second_look:
        earlier = parent.network(network.backbone.compute)
        own = {name: x for name, x in parent.params.items() if not name.startswith("backbone/")}

        def guess(tokens: np.ndarray) -> np.ndarray:
            grids = tokens.reshape(-1, others.side, others.side, tokens.shape[-1])
            maps = np.asarray(jax.jit(earlier.patch_maps)(own, grids)).reshape(-1, earlier.num_parts + 1)
            return np.insert(maps, [-1] * (len(names) - earlier.num_parts), 0, axis=1)

        guesses = Guesses(guess(lessons.tokens), guess(others.tokens)[::_STRIDE])
    return taught.fit(lessons, _rows(others.tokens)[::_STRIDE], guesses)


def _taught_probe(
    survey: Survey, examples: Sequence[Example], others: Sequence[Example], before: Probe
) -> Probe:
    def guess(sample: Sample) -> np.ndarray:
        assert sample.colours is not None
        inside = foreground.outlines(foreground.scores_of(before, sample.tokens), sample.colours)
        return _shares(inside.astype(np.uint8), 1)

    (plain, seen), (flipped, mirrored) = (_lessons(survey, examples, 1, flip) for flip in (False, True))
    sample = survey.features_of(others)
    guesses = Guesses(np.concatenate([guess(seen), guess(mirrored)]), guess(sample)[::_STRIDE])
    inside, outside = taught.fit(_joined(plain, flipped), _rows(sample.tokens)[::_STRIDE], guesses)
    return SCORE_PER_LOGIT * (inside - outside)


def _lessons(
    survey: Survey, examples: Sequence[Example], parts: int, flipped: bool
) -> tuple[Lessons, Sample]:
    sample = survey.features_of(examples, flipped)
    masks = np.stack([_in_region(example, sample.side * PIXELS_PER_PATCH) for example in examples])
    masks = np.where(masks == UNLABELLED, masks, masks.clip(max=parts))
    shares = _shares(masks[:, :, ::-1] if flipped else masks, parts)
    return Lessons(_rows(sample.tokens), shares, len(examples)), sample


def _joined(first: Lessons, second: Lessons) -> Lessons:
    tokens, shares = (np.concatenate(both) for both in zip(first[:2], second[:2], strict=True))
    return Lessons(tokens, shares, first.views + second.views)


def _in_region(example: Example, side: int) -> np.ndarray:
    assert example.taught
    mask = Image.fromarray(example.taught())
    edges = tuple(np.multiply(example.region or (0, 0, 1, 1), mask.size * 2).tolist())
    return np.asarray(mask.resize((side, side), Image.Resampling.NEAREST, edges))


def _shares(masks: np.ndarray, parts: int) -> Float[np.ndarray, "rows channels"]:
    """Each patch's share of each part, and then of the background."""
    grid = masks.shape[1] // PIXELS_PER_PATCH
    patches = masks.reshape(-1, grid, PIXELS_PER_PATCH, grid, PIXELS_PER_PATCH).swapaxes(2, 3)
    patches = patches.reshape(-1, PIXELS_PER_PATCH**2)
    return np.column_stack(
        [np.mean(patches == x, axis=1, dtype=np.float32) for x in (*range(1, parts + 1), 0)]
    )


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

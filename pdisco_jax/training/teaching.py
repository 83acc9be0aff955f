"""Learns the foreground and the parts from the masks that `--teach` gives."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

from pdisco_jax.backbones.base import within
from pdisco_jax.data.annotations.mask_values import UNLABELLED
from pdisco_jax.data.batches import Batch
from pdisco_jax.data.dataset import WHOLE_PHOTO, Example
from pdisco_jax.discovery import settings
from pdisco_jax.discovery.foreground import find_outlines
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.discovery.taught import (
    LabelledSet,
    Linear,
    PseudoLabels,
    SoftLabels,
    fit_classifier,
    mirrored_parts,
)
from pdisco_jax.masks import crf
from pdisco_jax.masks.probe import Probe
from pdisco_jax.pipeline.features import FeatureCache
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime import devices, resampling
from pdisco_jax.training.sampling import sample_with_colours


def teach_probe(
    cache: FeatureCache, taught: Sequence[Example], others: Sequence[Example], earlier: Probe
) -> Probe:
    """Corrects a probe for the foreground.

    Args:
      cache: gives the examples' features.
      taught: tiles or crops that have masks. Any part in them counts as the object.
      others: tiles or crops that have none, and get pseudo-labels from the earlier probe.
      earlier: the probe to correct.
    """
    chosen = settings.TEACHING
    plain, flipped = sample_with_colours(cache, taught), sample_with_colours(cache, taught, flipped=True)
    unlabelled = sample_with_colours(cache, others)
    masks = _masks(taught, plain.side * crf.CRF.pixels_per_patch)
    masks = np.where(masks == UNLABELLED, masks, masks.clip(max=1))
    fine = chosen.upsampling * plain.side
    labelled = LabelledSet(
        np.concatenate([plain.grids, flipped.grids]),
        _soft_labels(np.concatenate([masks, masks[:, :, ::-1]]), 1, fine),
    )

    outlines = [
        find_outlines(sample, earlier, cache.encoder.batcher) for sample in (plain, flipped, unlabelled)
    ]
    pseudo_labels = PseudoLabels(
        of_labelled=_soft_labels(np.concatenate(outlines[:2]), 1, fine),
        of_unlabelled=_soft_labels(outlines[2], 1, plain.side).reshape(2, -1)[:, :: chosen.unlabelled_stride],
    )
    inside, outside = fit_classifier(labelled, unlabelled.rows[:: chosen.unlabelled_stride], pseudo_labels)
    return crf.CRF.scores_per_taught_logit * (inside - outside)


def teach_parts(
    cache: FeatureCache,
    taught: Sequence[Example],
    others: Sequence[Example],
    names: tuple[str, ...],
    parent: PartModel | None,
) -> tuple[Linear, bool]:
    """Learns parts from their masks.

    Args:
      cache: gives the examples' features.
      taught: the crops that have masks.
      others: crops that have none.
      names: of the parts.
      parent: the model that the run starts from. If it has these parts, the masks correct it.

    Returns:
      A classifier of patches into the parts and the background, and whether the parts follow colour edges.
    """
    chosen = settings.TEACHING
    plain, unlabelled = sample_with_colours(cache, taught), sample_with_colours(cache, others)
    masks = _masks(taught, plain.side * crf.CRF.pixels_per_patch)
    labelled = LabelledSet(plain.grids, _soft_labels(masks, len(names), chosen.upsampling * plain.side))

    pseudo_labels = None
    if parent and parent.refiner and names[: parent.num_parts] == parent.part_names:
        of_labelled = _predict_labels(cache, parent, plain, len(names), chosen.upsampling)
        agreement = np.minimum(of_labelled, labelled.labels)[:-1].sum() / labelled.labels[:-1].sum()
        if agreement >= chosen.least_agreement:
            of_others = _predict_labels(cache, parent, unlabelled, len(names), 1).reshape(len(names) + 1, -1)
            pseudo_labels = PseudoLabels(of_labelled, of_others[:, :: chosen.unlabelled_stride])

    if pseudo_labels is None:  # A correction is not flipped: nothing tells whether its twin is wrong too.
        flipped = LabelledSet(
            sample_with_colours(cache, taught, flipped=True).grids, labelled.labels[..., ::-1]
        )
        twins = mirrored_parts(labelled, flipped, names)
        labelled = LabelledSet(
            np.concatenate([labelled.tokens, flipped.tokens]),
            np.concatenate([labelled.labels, flipped.labels[twins]], axis=1),
        )
    classifier = fit_classifier(labelled, unlabelled.rows[:: chosen.unlabelled_stride], pseudo_labels)
    shown = labelled.labels.sum(axis=(1, 2, 3))
    if pseudo_labels:
        shown += pseudo_labels.of_unlabelled.sum(axis=1)
    # A part that nothing shows has next to no weights, and float32 prototypes could not express its bias.
    classifier[np.flatnonzero(shown[:-1] < 1e-3), -1] = -np.inf
    assert plain.colours is not None
    return classifier, _borders_follow_edges(masks, plain.colours)


def is_well_framed(example: Example) -> bool:
    """Whether a located example's region holds its taught object, and not much else."""
    assert example.region
    masks = _masks([dataclasses.replace(example, region=WHOLE_PHOTO), example], 256)
    in_photo, in_crop = np.isin(masks, (0, UNLABELLED), invert=True)
    left, top, right, bottom = example.region
    held = in_crop.mean() * (right - left) * (bottom - top)
    spanned = in_crop.any(axis=0).mean() * in_crop.any(axis=1).mean()
    chosen = settings.TEACHING
    return not in_photo.any() or (
        held >= chosen.least_held * in_photo.mean() and spanned >= chosen.least_filled
    )


def _masks(examples: Sequence[Example], side: int) -> UInt8[np.ndarray, "images side side"]:
    """Each example's taught mask within its region."""
    masks = []
    for example in examples:
        assert example.taught_mask
        mask = Image.fromarray(example.taught_mask())
        edges = tuple(np.multiply(example.region or WHOLE_PHOTO, mask.size * 2).tolist())
        masks.append(np.asarray(mask.resize((side, side), Image.Resampling.NEAREST, edges)))
    return np.stack(masks)


def _soft_labels(masks: np.ndarray, num_parts: int, side: int) -> SoftLabels:
    """The share of each part, and then of the background, in each cell of a coarser grid."""
    pixels = masks.shape[1]
    # Row i holds the length that cell i shares with each pixel.
    overlaps = (
        np.kron(np.eye(side), np.ones(pixels)).reshape(side, pixels, side).mean(axis=2, dtype=np.float32)
    )
    pooling = overlaps / overlaps.sum(axis=1, keepdims=True)
    values = [*range(1, num_parts + 1), 0]
    return np.stack([pooling @ (masks == value).astype(np.float32) @ pooling.T for value in values])


def _predict_labels(
    cache: FeatureCache, parent: PartModel, sample: Sample, num_parts: int, upsampling: int
) -> SoftLabels:
    """The parent's parts in a sample, with empty channels for the parts that the masks add."""
    head_only = parent.replace(params=within("head", parent.params))
    weights = devices.place(head_only.for_programs(), cache.encoder.batcher.mesh)
    maps = np.stack(
        cache.encoder.batcher.run(_patch_maps, weights, ({"tokens": grid} for grid in sample.grids))
    )
    maps = np.insert(maps, [-1] * (num_parts - parent.num_parts), 0, axis=-1)
    enlarging = resampling.bilinear(sample.side, upsampling * sample.side)
    return enlarging @ np.moveaxis(maps, -1, 0) @ enlarging.T


def _patch_maps(model: PartModel, batch: Batch) -> Float[Array, "batch grid grid channels"]:
    return model.patch_maps(model.network.apply_head(model.params, batch["tokens"]).maps, batch["tokens"])


def _borders_follow_edges(
    masks: UInt8[np.ndarray, "images side side"], colours: Float[np.ndarray, "images side side 3"]
) -> bool:
    """Whether colour changes much more across the borders between parts than within parts."""
    reach, across, within = settings.TEACHING.edge_reach, [], []
    for numbers, pixels in ((masks, colours), (masks.swapaxes(1, 2), colours.swapaxes(1, 2))):
        changes = np.linalg.norm(pixels[:, reach:] - pixels[:, :-reach], axis=-1)
        before, after = numbers[:, :-reach], numbers[:, reach:]
        on_parts = (np.minimum(before, after) > 0) & (np.maximum(before, after) < UNLABELLED)
        across.append(changes[on_parts & (before != after)])
        within.append(changes[on_parts & (before == after)])
    at_borders = np.concatenate(across)
    if not at_borders.size:
        return True
    return bool(at_borders.mean() > settings.TEACHING.edge_contrast * np.concatenate(within).mean())

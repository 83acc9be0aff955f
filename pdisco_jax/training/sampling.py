"""Draws samples of a training set's features, for what is fitted before any gradient step."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from pdisco_jax.data.dataset import Example, across_classes
from pdisco_jax.discovery import settings
from pdisco_jax.discovery.foreground import fit_rough_probe
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.masks.probe import Probe, foreground_scores
from pdisco_jax.pipeline.encoder import Encoding, ViewFeatures
from pdisco_jax.pipeline.features import FeatureCache

log = logging.getLogger(__name__)


def for_a_probe(cache: FeatureCache, examples: Sequence[Example], count: int | None = None) -> list[Example]:
    """Picks up to `count` examples, spread over the classes, and no more than a probe is fitted on."""
    chosen = settings.SAMPLING
    most = max(chosen.probe_patches // cache.encoder.network.spec.grid**2, chosen.fewest_probe_images)
    return across_classes(examples, min(count or most, most))


def sample_with_colours(cache: FeatureCache, examples: Sequence[Example], flipped: bool = False) -> Sample:
    """Every patch of these examples, with the colours that the CRF needs."""
    return Sample.of(_features(cache, examples, flipped), with_colours=True)


def sample_for_clustering(cache: FeatureCache, train: Sequence[Example], probe: Probe | None) -> Sample:
    """A sample to find parts in, with its labels, its foreground and the effect of a flip.

    The foreground is that of `probe`, or else a rough one.
    """
    chosen = across_classes(train, settings.SAMPLING.clustered_images)
    log.info("Finding parts by clustering %d images.", len(chosen))
    sample = Sample.of(_features(cache, chosen))
    if probe is None:
        probe = fit_rough_probe(sample)

    few = across_classes(chosen, settings.SAMPLING.flipped_images)
    mirror = np.zeros((sample.tokens.shape[-1], sample.tokens.shape[-1]))
    for plain, flipped in zip(_features(cache, few), _features(cache, few, flipped=True), strict=True):
        tokens = plain["tokens"].astype(np.float32)
        differences = (tokens - flipped["tokens"][:, ::-1])[foreground_scores(probe, tokens) > 0]
        mirror += differences.T @ differences
    labels = np.array([example.label or 0 for example in chosen])
    foreground = foreground_scores(probe, sample.tokens) > 0
    return dataclasses.replace(sample, labels=labels, foreground=foreground, mirror=mirror)


def _features(
    cache: FeatureCache, examples: Sequence[Example], flipped: bool = False
) -> Iterable[ViewFeatures]:
    encoding = Encoding(dataclasses.replace(cache.encoder.network.view, flipped=flipped))
    cache.store(examples, encoding, "flipped sample" if flipped else "sample", in_memory=False)
    return cache.encoder.with_tokens(views[0] for views in cache.get_or_encode(examples, encoding))

"""Draws samples of a training set's features, for what is fitted before any gradient step."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from pdisco_jax.data.dataset import Example, across_classes
from pdisco_jax.data.views import View
from pdisco_jax.discovery import settings
from pdisco_jax.discovery.foreground import fit_rough_probe
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.masks.localizer import tiles_of
from pdisco_jax.masks.probe import Probe, foreground_scores
from pdisco_jax.methods.network import Network
from pdisco_jax.pipeline.encoder import Encoding, ViewFeatures
from pdisco_jax.pipeline.features import FeatureCache

log = logging.getLogger(__name__)


class FeatureSampler:
    """Gives `Sample`s of examples' test views, through the feature cache.

    Attributes:
      cache: that cache.
      batcher: runs the fits' own programs.
      probe_images: how many images a probe is fitted on.
    """

    def __init__(self, cache: FeatureCache, network: Network) -> None:
        self.cache, self.batcher = cache, cache.encoder.batcher
        self._view: View = network.view
        by_patches = settings.SAMPLING.probe_patches // network.spec.grid**2
        self.probe_images = max(by_patches, settings.SAMPLING.fewest_probe_images)

    def with_colours(self, examples: Sequence[Example], flipped: bool = False) -> Sample:
        """Every patch of these examples, with the colours that the CRF needs."""
        return Sample.of(self._features(examples, flipped), with_colours=True)

    def for_clustering(self, train: Sequence[Example], probe: Probe | None) -> Sample:
        """A sample to find parts in, with its labels, its foreground and the effect of a flip.

        The foreground is that of `probe`, or else a rough one.
        """
        chosen = across_classes(train, settings.SAMPLING.clustered_images)
        log.info("Finding parts by clustering %d images.", len(chosen))
        sample = Sample.of(self._features(chosen))
        if probe is None:
            probe = fit_rough_probe(sample)

        few = across_classes(chosen, settings.SAMPLING.flipped_images)
        mirror = np.zeros((sample.tokens.shape[-1], sample.tokens.shape[-1]))
        for plain, flipped in zip(self._features(few), self._features(few, flipped=True), strict=True):
            tokens = plain["tokens"].astype(np.float32)
            differences = (tokens - flipped["tokens"][:, ::-1])[foreground_scores(probe, tokens) > 0]
            mirror += differences.T @ differences
        labels = np.array([example.label or 0 for example in chosen])
        foreground = foreground_scores(probe, sample.tokens) > 0
        return dataclasses.replace(sample, labels=labels, foreground=foreground, mirror=mirror)

    def _features(self, examples: Sequence[Example], flipped: bool = False) -> Iterable[ViewFeatures]:
        encoding = Encoding(dataclasses.replace(self._view, flipped=flipped))
        self.cache.store(examples, encoding, "flipped sample" if flipped else "sample", in_memory=False)
        return self.cache.encoder.with_tokens(views[0] for views in self.cache.get(examples, encoding))


def all_tiles(examples: Sequence[Example]) -> list[Example]:
    """What a localiser sees of these photos, one after another."""
    return list(itertools.chain.from_iterable(map(tiles_of, examples)))

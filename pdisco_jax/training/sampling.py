"""Reads a training set's features for what is found before any step: the foreground and the first parts."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.dataset import SPLITS, Dataset, Example, across_classes
from pdisco_jax.discovery import foreground
from pdisco_jax.discovery.foreground import Probe
from pdisco_jax.discovery.sample import MAX_IMAGES, Sample
from pdisco_jax.inference.encoder import Encoder, Encoding
from pdisco_jax.inference.feature_cache import FeatureCache
from pdisco_jax.masks.regions import region_among, tiles_of
from pdisco_jax.methods.network import FIRST_PROBE, SECOND_PROBE, Network
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.errors import UserError

log = logging.getLogger(__name__)

_PROBE_PATCHES = 192 * 256  # that a foreground probe is fitted on, in 64 images or more
_FLIPPED = 64
# Rounds of self-training, and the cut. The first look's is low, since its box should hold the whole object.
_FIRST_LOOK, _SECOND_LOOK = (5, 0.45), (6, 0.55)


class Survey:
    def __init__(self, network: Network, encoder: Encoder, backbone: Params, probes: Params) -> None:
        """`probes` are a trained model's, if the run starts from one. Otherwise they are fitted."""
        if not network.backbone.spec.has_class_token:
            raise UserError(
                "model.start=clustered and model.second_look need a ViT as model.backbone. "
                "With a ResNet, set them to random and false."
            )
        self._network, self._encoder, self._backbone, self.probes = network, encoder, backbone, dict(probes)
        self._plain, self._count = (
            Encoding(network.view),
            max(_PROBE_PATCHES // network.backbone.spec.grid**2, 64),
        )
        self._frozen_tokens = jax.jit(lambda params, inputs: network.grids(params, inputs).frozen)

    def first_look(self, dataset: Dataset) -> Dataset:
        """The data with each object's region."""
        cache = FeatureCache(self._encoder, memory_bytes=0)  # These features are read once or twice.
        tiles = {split: self._tiles(getattr(dataset, split), split, cache) for split in SPLITS}
        if FIRST_PROBE not in self.probes:
            chosen = across_classes([tile for photo in tiles["train"] for tile in photo], self._count)
            log.info("Learning the foreground from %d images.", len(chosen))
            sample = Sample.of(self._records(chosen), with_colours=True)
            rough = foreground.rough_probe(sample, [tile.region for tile in chosen if tile.region])
            probe = self._fit(FIRST_PROBE, sample, rough, *_FIRST_LOOK)
            if doubt := foreground.find_doubt(sample, probe):
                log.warning("The foreground is doubtful: it %s. Look at the report's pictures.", doubt)

        def located(split: str) -> Iterator[Example]:
            records = self._records([tile for photo in tiles[split] for tile in photo])
            scores = (foreground.scores_of(self.probes[FIRST_PROBE], x["tokens"]) for x in records)
            for example, own in zip(getattr(dataset, split), tiles[split], strict=True):
                regions, grids = [x.region for x in own if x.region], list(itertools.islice(scores, len(own)))
                yield dataclasses.replace(example, region=region_among(regions, grids))

        splits: Any = {split: list(located(split)) for split in SPLITS}
        return dataclasses.replace(dataset, **splits)

    def second_look(self, train: Sequence[Example]) -> None:
        """Fits the probe for the objects' crops."""
        if SECOND_PROBE not in self.probes:
            sample = Sample.of(self._records(across_classes(train, self._count)), with_colours=True)
            self._fit(SECOND_PROBE, sample, self.probes[FIRST_PROBE], *_SECOND_LOOK)

    def sample(self, train: Sequence[Example]) -> Sample:
        """A sample to find parts in, with its foreground and the effect of a flip."""
        chosen = across_classes(train, MAX_IMAGES)
        log.info("Finding parts by clustering %d images.", len(chosen))
        sample = Sample.of(self._records(chosen))
        probe = self.probes[SECOND_PROBE] if self._network.second_look else foreground.rough_probe(sample)

        few = across_classes(chosen, _FLIPPED)
        flipped = Encoding(dataclasses.replace(self._network.view, flipped=True))
        twins = FeatureCache(self._encoder, 0).attach(
            [_uncached(x) for x in few], "plain", flipped, "flipped images"
        )
        mirror = np.zeros((sample.tokens.shape[-1],) * 2)
        for record, twin in zip(self._records(few), self._records(twins, flipped), strict=True):
            tokens = record["tokens"].astype(np.float32)
            differences = (tokens - twin["tokens"][:, ::-1])[foreground.scores_of(probe, tokens) > 0]
            mirror += differences.T @ differences
        mask = foreground.scores_of(probe, sample.tokens) > 0
        labels = np.array([example.label or 0 for example in chosen])
        return dataclasses.replace(sample, labels=labels, foreground=mask, mirror=mirror)

    def _fit(self, name: str, sample: Sample, start: Probe, rounds: int, cut: float) -> Probe:
        self.probes[name] = np.asarray(
            hosts.from_leader(foreground.refined_probe(sample, start, rounds, cut))
        )
        return self.probes[name]

    def _tiles(self, examples: Sequence[Example], split: str, cache: FeatureCache) -> list[list[Example]]:
        """What the first look sees of each photo, with its features."""
        with ThreadPoolExecutor() as pool:
            regions = list(pool.map(lambda example: tiles_of(example.image.size()), examples))
        tiles = [
            dataclasses.replace(x, region=y) for x, own in zip(examples, regions, strict=True) for y in own
        ]
        cached = iter(cache.attach(tiles, "plain", self._plain, f"whole {split} photos"))
        return [list(itertools.islice(cached, len(own))) for own in regions]

    def _records(self, examples: Sequence[Example], encoding: Encoding | None = None) -> Iterator[Any]:
        """Each example's features, with the tokens that a record cut before an inserted block lacks."""
        cached = [read for example in examples for read in example.cached.get("plain", ())]
        is_whole = len(cached) == len(examples)
        records = (
            (read() for read in cached)
            if is_whole
            else self._encoder.encode(encoding or self._plain, examples)
        )
        if not self._network.backbone.spec.inserted:
            yield from records
            return
        params = jax.device_put(self._backbone)
        for record in records:
            tokens = self._frozen_tokens(params, {"stream": record["stream"][None].astype(np.float32)})
            yield {name: record[name] for name in record.dtype.names or ()} | {
                "tokens": np.asarray(tokens)[0]
            }


def _uncached(example: Example) -> Example:
    return dataclasses.replace(example, cached={})

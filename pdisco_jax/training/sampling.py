"""Reads a training set's features for what is found before any step: the foreground and the first parts."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.dataset import Example, across_classes
from pdisco_jax.discovery import foreground
from pdisco_jax.discovery.foreground import Probe
from pdisco_jax.discovery.sample import MAX_IMAGES, Sample
from pdisco_jax.inference.encoder import Encoding
from pdisco_jax.inference.feature_cache import FeatureCache
from pdisco_jax.inference.first_look import located, tiled
from pdisco_jax.methods.network import FIRST_PROBE, SECOND_PROBE, Network
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.errors import UserError

log = logging.getLogger(__name__)

_PROBE_PATCHES = 192 * 256  # that a foreground probe is fitted on, in 64 images or more
_FLIPPED = 64
# Rounds of self-training, and the cut. The first look's is low, since its box should hold the whole object.
_FIRST_LOOK, _SECOND_LOOK = (5, 0.45), (6, 0.55)


class Survey:
    def __init__(self, network: Network, cache: FeatureCache, backbone: Params, probes: Params) -> None:
        """`probes` are a trained model's, if the run starts from one. Otherwise they are fitted."""
        if not network.backbone.spec.has_class_token:
            raise UserError(
                "model.start=clustered and model.second_look need a ViT as model.backbone. "
                "With a ResNet or a ConvNeXt, set them to random and false."
            )
        self._network, self._cache, self._backbone, self.probes = network, cache, backbone, dict(probes)
        self._plain, self._count = (
            Encoding(network.view),
            max(_PROBE_PATCHES // network.backbone.spec.grid**2, 64),
        )
        self._tiles: dict[tuple[int, ...], list[list[Example]]] = {}
        self._frozen_tokens = jax.jit(lambda params, inputs: network.grids(params, inputs).frozen)

    def first_look(self, train: Sequence[Example]) -> None:
        """Fits the probe for whole photos."""

        def fit() -> Probe:
            log.info("Learning the foreground from %d images.", len(chosen))
            sample = self.features_of(chosen)
            rough = foreground.rough_probe(sample, [tile.region for tile in chosen if tile.region])
            probe = foreground.refined_probe(sample, rough, *_FIRST_LOOK)
            return np.append(probe, foreground.DOUBTS.index(foreground.find_doubt(sample, probe)))

        if FIRST_PROBE not in self.probes:
            chosen = self.spread([tile for photo in self.tiles(train, "train") for tile in photo])
            fitted = self._remembered(fit, chosen)
            self.probes[FIRST_PROBE] = fitted[:-1]
            if doubt := foreground.DOUBTS[int(fitted[-1])]:
                log.warning(
                    "The foreground is doubtful: it %s. Look at the report, and correct it with --teach.",
                    doubt,
                )

    def second_look(self, train: Sequence[Example]) -> None:
        """Fits the probe for the objects' crops."""

        def fit() -> Probe:
            return foreground.refined_probe(self.features_of(chosen), first, *_SECOND_LOOK)

        if SECOND_PROBE not in self.probes:
            chosen, first = self.spread(train), self.probes[FIRST_PROBE]
            self.probes[SECOND_PROBE] = self._remembered(fit, chosen, first.tobytes())

    def located(self, examples: Sequence[Example], split: str) -> list[Example]:
        """The examples with their objects' regions."""
        tiles = self.tiles(examples, split)
        records = self._records([tile for photo in tiles for tile in photo])
        scores = (foreground.scores_of(self.probes[FIRST_PROBE], x["tokens"]) for x in records)
        return located(examples, tiles, scores)

    def spread(self, examples: Sequence[Example], count: int = 0) -> list[Example]:
        """As many as a probe is fitted on, or fewer."""
        return across_classes(examples, min(count or self._count, self._count))

    def features_of(self, examples: Sequence[Example], flipped: bool = False) -> Sample:
        """Every patch of these examples, with its colours."""
        return Sample.of(self._records(examples, flipped), with_colours=True)

    def sample(self, train: Sequence[Example]) -> Sample:
        """A sample to find parts in, with its foreground and the effect of a flip."""
        chosen = across_classes(train, MAX_IMAGES)
        log.info("Finding parts by clustering %d images.", len(chosen))
        sample = Sample.of(self._records(chosen))
        probe = self.probes[SECOND_PROBE] if self._network.second_look else foreground.rough_probe(sample)

        few = across_classes(chosen, _FLIPPED)
        mirror = np.zeros((sample.tokens.shape[-1],) * 2)
        for record, twin in zip(self._records(few), self._records(few, flipped=True), strict=True):
            tokens = record["tokens"].astype(np.float32)
            differences = (tokens - twin["tokens"][:, ::-1])[foreground.scores_of(probe, tokens) > 0]
            mirror += differences.T @ differences
        mask = foreground.scores_of(probe, sample.tokens) > 0
        labels = np.array([example.label or 0 for example in chosen])
        return dataclasses.replace(sample, labels=labels, foreground=mask, mirror=mirror)

    def tiles(self, examples: Sequence[Example], split: str) -> list[list[Example]]:
        """What the first look sees of each photo, with its features."""
        if (key := tuple(id(example.image) for example in examples)) not in self._tiles:
            by_photo = tiled(examples)
            tiles = [tile for photo in by_photo for tile in photo]
            cached = iter(
                self._cache.attach(tiles, "plain", self._plain, f"whole {split} photos", in_memory=False)
            )
            self._tiles[key] = [list(itertools.islice(cached, len(own))) for own in by_photo]
        return self._tiles[key]

    def _remembered(self, fit: Callable[[], Probe], examples: Sequence[Example], start: bytes = b"") -> Probe:
        keys = "".join(self._cache.encoder.keys(self._plain, examples))
        key = hashlib.sha256(f"{foreground.VERSION}{keys}".encode() + start).hexdigest()
        return self._cache.remembered(key, lambda: np.asarray(hosts.from_leader(fit()), np.float32))

    def _records(self, examples: Sequence[Example], flipped: bool = False) -> Iterator[Any]:
        """Each example's features, with the tokens that a record cut before an inserted block lacks."""
        encoding = Encoding(dataclasses.replace(self._network.view, flipped=flipped))
        if flipped or not all("plain" in example.cached for example in examples):
            bare = [dataclasses.replace(example, cached={}) for example in examples]
            examples = self._cache.attach(
                bare, "plain", encoding, "flipped " * flipped + "sample", in_memory=False
            )
        is_cached = all(example.cached for example in examples)
        records = (
            (example.cached["plain"][0]() for example in examples)
            if is_cached
            else (views[0] for views in self._cache.encoder.encode(encoding, examples))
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

"""Before the first step: images are checked or their features cached, and the head is started."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pdisco_jax import hosts
from pdisco_jax.backbones import ViT
from pdisco_jax.config import PATCH_SIZE
from pdisco_jax.data.dataset import SPLITS, Dataset, across_classes
from pdisco_jax.data.pipeline import evaluation_batches
from pdisco_jax.data.transforms import View
from pdisco_jax.errors import UserError
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.network import Network, Params
from pdisco_jax.methods.sample import MAX_IMAGES, Sample
from pdisco_jax.training.batching import with_progress
from pdisco_jax.training.encoder import Encoder, Encoding
from pdisco_jax.training.evaluation import needs_noise
from pdisco_jax.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)


def prepare(
    method: Method, params: Params, dataset: Dataset, mesh: Mesh, resuming: bool
) -> tuple[Dataset, Params]:
    """The data, with features where the recipe lets them be reused, and the parameters to start from."""
    config, plain = method.config, Encoding(method.network.view)
    is_drawn = config.data.augment or (method.draws_extras and bool(method.extras))
    views = Encoding(
        method.view, config.data.cached_views if is_drawn else 1, extras=method.extras, is_drawn=is_drawn
    )
    caches = config.model.backbone_mode == "frozen" and views.count > 0
    clusters = config.model.start == "clustered" and not resuming
    if not (caches or resuming):  # caching reads every image anyway
        _read_every_image(dataset, 16 * mesh.size)
    if not (caches or clusters):
        return dataset, params

    encoder = Encoder(method, params, mesh)
    if clusters and not isinstance(method.network.backbone, ViT):
        raise UserError("The clustered start needs a DINOv2 backbone. Set model.start=random.")
    if caches:
        dataset = _with_features(dataset, FeatureCache(encoder, 1e9 * config.data.cache_gb), plain, views)
    if not clusters:
        return dataset, params
    chosen = across_classes(dataset.train, MAX_IMAGES)
    log.info("Finding parts by clustering %d images.", len(chosen))
    cached = [read for example in chosen for read in example.cached.get("plain", ())]
    records = (read() for read in cached) if cached else encoder.encode(plain, chosen)
    sample = Sample.of(_with_tokens(method.network, params, records))
    return dataset, params | hosts.from_leader(method.clustered_start(sample))


def _with_tokens(network: Network, params: Params, records: Iterable[np.void]) -> Iterator[Any]:
    """A record that stops before an inserted block is taken through the rest of the backbone."""
    if not network.backbone.spec.inserted:
        yield from records
        return
    finish, params = jax.jit(network.tokens), jax.device_put(params)
    for record in records:
        tokens = finish(params, {"stream": record["stream"][None].astype(np.float32)})
        yield {
            "tokens": np.asarray(tokens)[0],
            "attention": record["attention"],
            "likeness": record["likeness"],
        }


def _with_features(dataset: Dataset, cache: FeatureCache, plain: Encoding, views: Encoding) -> Dataset:
    """What is read most often comes first."""
    splits = {split: getattr(dataset, split) for split in SPLITS}
    if views != plain:
        splits["train"] = cache.attach(splits["train"], "training", views, "training views")
    for split in SPLITS:
        splits[split] = cache.attach(splits[split], "plain", plain, f"{split} images")
    if views == plain:
        splits["train"] = [
            dataclasses.replace(x, cached={**x.cached, "training": x.cached["plain"]}) if x.cached else x
            for x in splits["train"]
        ]
    if needs_noise(splits[scored := dataset.scored_split]):
        noisy = dataclasses.replace(plain, noisy=True)
        splits[scored] = cache.attach(splits[scored], "noisy", noisy, f"{scored} images under noise")
    return dataclasses.replace(dataset, **splits)


def _read_every_image(dataset: Dataset, batch_size: int) -> None:
    """A damaged test image or mask should not wait until training has ended."""
    examples = [*dataset.train, *dataset.validation, *dataset.test]
    batches = evaluation_batches(examples, View(PATCH_SIZE), batch_size=batch_size)
    collections.deque(with_progress(batches, "Checking images", len(examples), batch_size), maxlen=0)

"""Before the first step: features are cached, and the head is initialised."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.batches import Batch
from pdisco_jax.data.dataset import SPLITS, Dataset
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.inference.encoder import Encoder, Encoding, trace_extras
from pdisco_jax.inference.evaluation import needs_noise
from pdisco_jax.inference.feature_cache import FeatureCache
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.network import SECOND_PROBE, within
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.rng import random_key
from pdisco_jax.training import teaching
from pdisco_jax.training.fine_tuning import inherited_head
from pdisco_jax.training.sampling import Survey
from pdisco_jax.weights.model import Model

log = logging.getLogger(__name__)


def prepare(
    method: Method,
    backbones: Params,
    dataset: Dataset,
    mesh: Mesh,
    resuming: bool,
    parent: Model | None = None,
) -> tuple[Dataset, Params, Callable[[Batch], Batch]]:
    """The data with any cached features, the initial parameters, and what recomputes uncached ones."""
    config, plain = method.config, Encoding(method.network.view)
    cache = functools.cache(
        lambda: FeatureCache(Encoder(method, backbones, mesh), 1e9 * config.data.cache_gb)
    )
    probes = within("foreground", parent.params) if parent else {}
    survey = functools.cache(lambda: Survey(method.network, cache(), backbones, probes))
    if method.network.second_look:  # It depends on no seed and no step, so a resumed run finds it again.
        survey().first_look(dataset.train)
        if dataset.lessons:
            teaching.teach_first_look(survey(), dataset)
        located: Any = {split: survey().located(getattr(dataset, split), split) for split in SPLITS}
        dataset = dataclasses.replace(dataset, **located)
    if views := _cached_views(method, backbones):
        dataset = _with_features(dataset, cache(), plain, views)
    if method.network.taught_parts:
        survey().probes.pop(SECOND_PROBE, None)
    elif method.network.second_look:
        survey().second_look(dataset.train)
        if dataset.lessons:
            teaching.teach_outline(survey(), dataset)

    def sample() -> Sample:
        return survey().sample(dataset.train)

    key = random_key(config.seed, "head")
    is_known = resuming or (parent and jax.eval_shape(method.init, key).keys() <= parent.params.keys())
    head = jax.device_get(method.init(key, None if is_known or dataset.taught_parts else sample))
    if dataset.taught_parts:  # The classifier then starts afresh, since what it reads has changed.
        linear, follows_edges = teaching.taught_parts(survey(), dataset, method.network, parent)
        head |= method.taught_head(linear)
        method.network = dataclasses.replace(method.network, follows_edges=bool(follows_edges))
    elif parent:
        head = inherited_head(parent, method, head)
    fitted = hosts.from_leader(head | (survey().probes if method.network.second_look else {}))
    recompute = functools.partial(cache().encoder.recompute, extras=views.extras) if views else dict
    return dataset, backbones | jax.device_get(fitted), recompute


def _cached_views(method: Method, backbones: Params) -> Encoding | None:
    """The training views, if the recipe fixes them and the backbone that reads them."""
    if method.config.model.backbone_mode != "frozen":
        return None
    data, extras = method.config.data, trace_extras(method, backbones)
    count = data.cached_views if (is_random := data.augment or extras.is_random) else 1
    return Encoding(method.view, count, extras=extras.digest, is_random=is_random) if count else None


def _with_features(dataset: Dataset, cache: FeatureCache, plain: Encoding, views: Encoding) -> Dataset:
    """The data with its features attached. Those read most often get memory first."""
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

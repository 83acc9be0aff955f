"""Carries out a run's `Plan`: all that comes before the first gradient step."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from pdisco_jax.backbones.base import Params, within
from pdisco_jax.config import Config
from pdisco_jax.data.annotations.part_names import default_name
from pdisco_jax.data.batches import Batch
from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.discovery import foreground, settings
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.masks.localizer import Localizer, tiles_of
from pdisco_jax.masks.probe import Probe
from pdisco_jax.masks.refiner import CrfRefiner
from pdisco_jax.methods.base import Method
from pdisco_jax.pipeline.batch_size import choose_batch_size
from pdisco_jax.pipeline.dataset_passes import locate
from pdisco_jax.pipeline.encoder import Encoder, Encoding, trace_extras
from pdisco_jax.pipeline.features import FeatureCache
from pdisco_jax.pipeline.model import PartModel, Parts
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.batching import Batcher
from pdisco_jax.runtime.rng import random_key
from pdisco_jax.training import teaching
from pdisco_jax.training.fine_tuning import inherited_head
from pdisco_jax.training.plan import Origin, Plan, require_class_token
from pdisco_jax.training.sampling import for_a_probe, sample_for_clustering, sample_with_colours

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """What training starts from.

    Attributes:
      model: with its localiser and refiner, and the network's first parameters. Its network is the one for
        inference, while the method keeps its own for training.
      training_params: those parameters, and any more that only training needs.
      dataset: with each object's region, and with the training views' features if they are cached.
      features: the cache, if the backbone stays frozen and the training views are fixed.
      recompute: gives a training batch the features that found no room there.
    """

    model: PartModel
    training_params: Params
    dataset: Dataset
    features: FeatureCache | None
    recompute: Callable[[Batch], Batch] | None


def fit_start(
    plan: Plan,
    method: Method,
    backbones: Params,
    dataset: Dataset,
    parent: PartModel | None,
    mesh: Mesh,
    resuming: bool = False,
) -> Start:
    """Fits the localiser, locates the objects, caches their features, and fits the refiner and the head.

    The fast recipe, which `folder` uses, takes every step: it fits a localiser and a refiner, caches one view
    of each crop, and clusters the parts. The paper's recipe takes only the last, with a random head.

    The localiser and the refiner depend on no seed and no step, so a resumed run finds them again.

    Args:
      plan: where each piece comes from.
      method: with its config.
      backbones: the pretrained parameters.
      dataset: with any taught masks.
      parent: the model that the run starts from.
      mesh: this host's devices.
      resuming: whether a checkpoint will replace the head, which then need not be fitted.
    """
    has_refiner = plan.refiner is not Origin.NONE
    model = PartModel(method.network, within("backbone", backbones))
    # No refiner is fitted yet, and any one shows how much memory a batch will need.
    batch_size = choose_batch_size(model.replace(refiner=CrfRefiner(None) if has_refiner else None), mesh)
    encoder = Encoder(method, backbones, Batcher(mesh, batch_size), with_colours=has_refiner)
    cache = FeatureCache(encoder, 1e9 * method.config.data.cache_gb)

    if plan.localizer is not Origin.NONE:
        model = model.replace(localizer=_fit_localizer(plan, cache, model, dataset, parent))
        located = {x: _locate(cache, model, getattr(dataset, x), x) for x in (*SPLITS, "taught")}
        # From here each example has a `region`, so any view of it is a view of its object's crop.
        dataset = dataclasses.replace(dataset, **located)  # type: ignore[arg-type]

    training_views = fixed_training_views(method, backbones)
    if training_views:
        dataset = _cache_features(cache, dataset, training_views, model)

    if plan.refiner in (Origin.FIT, Origin.INHERIT):
        model = model.replace(refiner=_fit_refiner(plan, cache, model, dataset, parent))

    if plan.parts is Origin.TEACH:
        others = for_a_probe(cache, dataset.train, settings.TEACHING.unlabelled_images)
        classifier, follow_edges = teaching.teach_parts(
            cache, dataset.taught, others, dataset.taught_parts, parent
        )
        head = method.init(random_key(method.config.seed, "head")) | method.taught_head(classifier)
        model = model.replace(refiner=CrfRefiner(None, follow_edges))
    else:
        inherits_from = parent if plan.parts is Origin.INHERIT else None
        head = _start_head(method, cache, model, dataset, inherits_from, resuming)
    head = jax.device_get(hosts.from_leader(head))

    # A refiner sets the maps' resolution itself.
    network = method.network.with_enlargement(1 if has_refiner else method.config.model.enlargement)
    model = model.replace(network=network, params=model.params | within("head", head))
    model = _with_names(model, method.config, dataset, parent)
    if training_views is None:
        return Start(model, backbones | head, dataset, features=None, recompute=None)
    recompute = functools.partial(encoder.recompute, extras=training_views.extras)
    return Start(model, backbones | head, dataset, cache, recompute)


def _fit_localizer(
    plan: Plan, cache: FeatureCache, model: PartModel, dataset: Dataset, parent: PartModel | None
) -> Localizer:
    encoding = Encoding(model.network.view)
    if plan.localizer is Origin.INHERIT:
        assert parent
        assert parent.localizer
        probe = parent.localizer.probe
    else:
        tiles = tiles_of(*dataset.train)
        cache.store(tiles, encoding, "whole train photos", in_memory=False)
        tiles = for_a_probe(cache, tiles)
        sample = sample_with_colours(cache, tiles)

        def fit() -> Probe:
            log.info("Learning the foreground from %d images.", len(tiles))
            regions = [tile.region for tile in tiles if tile.region]
            return foreground.fit_localizer_probe(sample, regions, cache.encoder.batcher)

        probe = cache.probe(fit, tiles, encoding, start=b"")
        if fault := foreground.suspect_foreground(sample, probe):
            log.warning(
                "The foreground is doubtful: it %s. Look at the report, and correct it with --teach.", fault
            )

    if plan.corrects_localizer:
        # Unless it misses a taught object it stays, and so do the crops and their cached features.
        located = _locate(cache, model.replace(localizer=Localizer(probe)), dataset.taught, "taught")
        if not all(map(teaching.is_well_framed, located)):
            log.info("The localiser misses some taught objects, so it learns from the masks too.")
            others = tiles_of(*for_a_probe(cache, dataset.train, settings.TEACHING.unlabelled_images))
            probe = hosts.from_leader(teaching.teach_probe(cache, tiles_of(*dataset.taught), others, probe))
    return Localizer(probe)


def _locate(cache: FeatureCache, model: PartModel, examples: Sequence[Example], split: str) -> list[Example]:
    """The examples with their objects' regions. Their tiles' features stay on disk, for later runs."""
    encoding, batcher = Encoding(model.network.view), cache.encoder.batcher
    cache.store(tiles_of(*examples), encoding, f"whole {split} photos", in_memory=False)
    return locate(Runner(model, batcher.mesh, batcher.batch_size, cache), examples)


def _fit_refiner(
    plan: Plan, cache: FeatureCache, model: PartModel, dataset: Dataset, parent: PartModel | None
) -> CrfRefiner:
    if plan.refiner is Origin.INHERIT:
        assert parent
        assert parent.refiner
        refiner = parent.refiner
    else:
        assert model.localizer
        crops, start = for_a_probe(cache, dataset.train), model.localizer.probe

        def fit() -> Probe:
            return foreground.fit_refiner_probe(
                sample_with_colours(cache, crops), start, cache.encoder.batcher
            )

        refiner = CrfRefiner(cache.probe(fit, crops, Encoding(model.network.view), start.tobytes()))

    if not plan.corrects_refiner:
        return refiner
    assert refiner.probe is not None
    probe = teaching.teach_probe(
        cache,
        dataset.taught,
        for_a_probe(cache, dataset.train, settings.TEACHING.unlabelled_images),
        refiner.probe,
    )
    return CrfRefiner(hosts.from_leader(probe))


def _start_head(
    method: Method,
    cache: FeatureCache,
    model: PartModel,
    dataset: Dataset,
    parent: PartModel | None,
    resuming: bool,
) -> Params:
    """The method's own start, or the parent's head. A method may have buffers too, which no model stores."""

    def sample() -> Sample:
        require_class_token(method)
        probes = [x.probe for x in (model.refiner, model.localizer) if x and x.probe is not None]
        return sample_for_clustering(cache, dataset.train, probes[0] if probes else None)

    key = random_key(method.config.seed, "head")
    shapes = jax.eval_shape(method.init, key)
    is_inherited = parent is not None and within("head", shapes).keys() == shapes.keys()
    head = jax.device_get(method.init(key, None if resuming or is_inherited else sample))
    return inherited_head(parent, method, head) if parent else head


def _with_names(model: PartModel, config: Config, dataset: Dataset, parent: PartModel | None) -> PartModel:
    """The model with its parts' and classes' names, and with the record of how it was made."""
    parts = parent.parts if parent else Parts()
    if dataset.taught_parts:
        names = enumerate(dataset.taught_parts, start=1)
        parts = Parts(tuple("" if name == default_name(number) else name for number, name in names))
    return model.replace(
        parts=parts,
        intensity=dataset.intensity,
        method=config.method,
        class_names=dataset.class_names or None,
        trained_on=dataset.training_fingerprints() | (parent.trained_on if parent else frozenset()),
    )


def fixed_training_views(method: Method, backbones: Params) -> Encoding | None:
    """The training views, if the recipe fixes them and the backbone that reads them."""
    if method.config.model.backbone_mode != "frozen":
        return None
    views = Encoding(method.view, extras=trace_extras(method, backbones))
    if not views.is_drawn:  # as in the fast recipe, which has one plain view
        return views
    count = method.config.data.cached_views
    return dataclasses.replace(views, count=count) if count else None


def _cache_features(cache: FeatureCache, dataset: Dataset, views: Encoding, model: PartModel) -> Dataset:
    """Stores all that the run will read, and attaches the training views. The most read get memory first."""
    plain = Encoding(model.network.view)
    cache.store(dataset.train, views, "train images" if views == plain else "training views")
    for split in SPLITS:
        cache.store(getattr(dataset, split), plain, f"{split} images")
    scored = dataset.split(dataset.scored_split)
    if scored[0].keypoints is not None:  # Stability is then scored.
        cache.store(
            scored, dataclasses.replace(plain, noisy=True), f"{dataset.scored_split} images under noise"
        )
    return dataclasses.replace(dataset, train=cache.with_cached_views(dataset.train, views))

"""Before the first step: images are checked or their features cached, and the head is started."""

import collections
import logging

from jax.sharding import Mesh

from pdisco_jax import hosts
from pdisco_jax.config import PATCH_SIZE
from pdisco_jax.data.dataset import Dataset, across_classes
from pdisco_jax.data.pipeline import evaluation_batches
from pdisco_jax.methods.base import Method, Params
from pdisco_jax.methods.sample import MAX_IMAGES, Sample
from pdisco_jax.training.encoder import Encoder
from pdisco_jax.training.feature_cache import FeatureCache
from pdisco_jax.training.inference import with_progress

log = logging.getLogger(__name__)


def prepare(
    method: Method, params: Params, dataset: Dataset, mesh: Mesh, resuming: bool
) -> tuple[Dataset, Params]:
    """The data, with features where the recipe lets them be reused, and the parameters to start from."""
    config = method.config
    caches = config.model.backbone_mode == "frozen" and not config.data.augment and not method.needs_pixels
    clusters = config.model.start == "clustered" and not resuming
    if not (caches or resuming):  # caching reads every image anyway
        _read_every_image(dataset, 16 * mesh.size)
    if not (caches or clusters):
        return dataset, params

    encoder = Encoder(method.network, params, mesh)
    if caches:
        dataset = FeatureCache(encoder, 1e9 * config.data.cache_gb).attach(dataset)
    if not clusters:
        return dataset, params
    chosen = across_classes(dataset.train, MAX_IMAGES)
    log.info("Finding parts by clustering %d images.", len(chosen))
    cached = [example.features for example in chosen if example.features]
    sample = Sample.of((read() for read in cached) if cached else encoder.encode(chosen))
    return dataset, params | hosts.from_leader(method.clustered_start(sample))


def _read_every_image(dataset: Dataset, batch_size: int) -> None:
    """A damaged test image or mask should not wait until training has ended."""
    examples = [*dataset.train, *dataset.validation, *dataset.test]
    batches = evaluation_batches(examples, size=PATCH_SIZE, batch_size=batch_size)
    collections.deque(with_progress(batches, "Checking images", len(examples), batch_size), maxlen=0)

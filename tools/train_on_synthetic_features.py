"""Trains the fast recipe on random features of CUB's full size, to show how much memory that needs.

    python tools/train_on_synthetic_features.py [--images 5994]

Only the backbone is replaced: the cache, the clustering, the pipeline and the step are the real ones.
It writes 30 GB to a temporary folder, and refuses to use more than `--cap-gb` of memory.
"""

import argparse
import logging
import os
import resource
import tempfile
from collections.abc import Iterator, Sequence
from unittest import mock

import numpy as np
from etils import epath

from pdisco_jax.backbones.base import within
from pdisco_jax.backbones.vit import SIZES
from pdisco_jax.config.files import get_config
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.methods.base import Task
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer
from pdisco_jax.pipeline.encoder import Encoder, Encoding, ViewFeatures
from pdisco_jax.runtime.rng import random_key
from pdisco_jax.training import fitting
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.plan import make_plan


class SyntheticEncoder(Encoder):
    def encode(self, examples: Sequence[Example], encoding: Encoding) -> Iterator[list[ViewFeatures]]:
        rng, records = np.random.default_rng(0), np.zeros(16, self.record_type(encoding))
        is_object = np.zeros(records["attention"].shape[1:], bool)
        is_object[8:-8, 8:-8] = True
        records["tokens"] = rng.normal(is_object[..., None], 1, records["tokens"].shape)
        records["attention"] = 0.5 + 2 * is_object
        for index in range(len(examples)):
            yield [{name: records[name][index % len(records)] for name in records.dtype.names}]


def _tiny_image(number: int) -> ImageFile:
    """Only its shape and its hash are read."""
    return ImageFile(str(number), f"P6 4 3 255 {number:036}".encode)


def train(images: int, folder: str) -> None:
    config = get_config("cub:fast", {"train.epochs": 1})
    method = PDiscoFormer(config, SIZES["base"], Task(list(map(str, range(200)))))
    layout = BatchLayout.of(config.train)
    examples = [Example(str(n), n % 200, _tiny_image(n)) for n in range(images + 1)]
    dataset = Dataset("synthetic", (), train=examples[1:], test=examples[:1])
    backbone = within("backbone", method.network.init(random_key(0, "head")))
    with mock.patch.object(fitting, "Encoder", SyntheticEncoder):
        start = fitting.fit_start(
            make_plan(method, dataset, None), method, backbone, dataset, None, layout.mesh
        )
    with Checkpoints(epath.Path(folder) / "checkpoints") as checkpoints:
        steps = len(
            list(Trainer(method, start.training_params, start.dataset.train, layout, checkpoints).run())
        )
    print(f"{steps} steps. Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=5994)
    parser.add_argument("--cap-gb", type=float, default=8)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (int(1e9 * arguments.cap_gb),) * 2)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pdisco_jax").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PDISCO_CACHE"] = cache
        train(arguments.images, cache)

"""Runs the cases over backbones, image sizes and device counts."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from pdisco_jax.backbones.vit import SIZES
from pdisco_jax.config import default_config
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.hardware import CORES
from pdisco_jax.workflows.benchmark.cases import CASES, Bench, Row
from pdisco_jax.workflows.benchmark.timing import Clock, matmul_rate

log = logging.getLogger(__name__)

_GROUP = 8


def run_suite(
    clock: Clock,
    cases: Sequence[str],
    backbones: Sequence[str] | None,
    image_sizes: Sequence[int] | None,
    device_counts: Sequence[int] | None,
    batch_size: int | None,
    settings: Mapping[str, Any],
) -> Iterator[Row]:
    """What is not given suits the hardware: a CPU takes the smallest model alone. Batches are per device."""
    available, on_cpu = devices.make_mesh().size, jax.default_backend() == "cpu"
    backbones = backbones or (["small"] if on_cpu else ["small", "base"])
    image_sizes = image_sizes or ([224] if on_cpu else [224, 518])
    configs = [
        _config(size, count or available, batch_size or _default_batch(size, on_cpu), settings)
        for size, count in itertools.product(image_sizes, device_counts or sorted({1, available}))
    ]
    for size in image_sizes:  # refuses a wrong one before anything is measured
        SIZES[backbones[0]].grid_for(size)
    rate_of = functools.cache(lambda precision: matmul_rate(precision, clock))

    for backbone, config in itertools.product(backbones, configs):
        size, count = config.data.image_size, config.train.num_devices
        bench = Bench(config, SIZES[backbone].replace(grid=SIZES[backbone].grid_for(size)), clock)
        for case in cases:
            for row in CASES[case](bench):
                speed = row["images_per_second"]
                if flops := row.pop("flops", None):
                    compute = bench.method.network.backbone.compute
                    rate = rate_of(compute.precision)
                    row.update(precision=compute.precision, attention=compute.attention, product_flops=rate)
                    row["share_of_product_rate"] = speed * flops / (count * rate)
                log.info("%s, ViT %s at %d pixels: %.1f images/s.", case, backbone, size, speed)
                yield {"case": case, "backbone": backbone, "image_size": size, "devices": count} | row


def describe_machine() -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind, "cpu_cores": CORES, "jax": jax.__version__}


def _default_batch(image_size: int, on_cpu: bool) -> int:
    """On an accelerator, the paper's whole batch."""
    on_a_cpu, elsewhere = (8, 128) if image_size <= 224 else (1, 32)
    return on_a_cpu if on_cpu else elsewhere


def _config(image_size: int, num_devices: int, batch_size: int, settings: Mapping[str, Any]) -> ConfigDict:
    train = {"batch_size": batch_size * num_devices, "group_size": math.gcd(batch_size, _GROUP), "epochs": 3}
    config = default_config().override({**settings, "data.image_size": image_size})
    config.train.update(train, num_devices=num_devices)
    devices.make_mesh(num_devices)  # refuses a wrong count before anything is measured
    return config.check()

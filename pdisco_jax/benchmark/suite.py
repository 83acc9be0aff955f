"""Runs the cases over backbones, image sizes and device counts."""

import dataclasses
import functools
import itertools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from pdisco_jax import devices
from pdisco_jax.backbones.vit import SIZES
from pdisco_jax.benchmark.cases import CASES, Bench, Row
from pdisco_jax.benchmark.timing import Clock, product_rate
from pdisco_jax.config import PATCH_SIZE, check_config, default_config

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
    rate_of = functools.cache(lambda precision: product_rate(precision, clock))

    for backbone, config in itertools.product(backbones, configs):
        size, count = config.data.image_size, config.train.num_devices
        bench = Bench(config, dataclasses.replace(SIZES[backbone], grid=size // PATCH_SIZE), clock)
        for case in cases:
            for row in CASES[case](bench):
                if flops := row.pop("flops", None):
                    compute = bench.method.network.backbone.compute
                    rate = rate_of(compute.precision)
                    row |= {
                        "precision": compute.precision,
                        "attention": compute.attention,
                        "product_flops": rate,
                    }
                    row["share_of_product_rate"] = row["images_per_second"] * flops / (count * rate)
                log.info(
                    "%s, ViT %s at %d pixels: %.1f images/s.", case, backbone, size, row["images_per_second"]
                )
                yield {"case": case, "backbone": backbone, "image_size": size, "devices": count} | row


def describe_machine() -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind, "cpu_cores": os.cpu_count(), "jax": jax.__version__}


def _default_batch(image_size: int, on_cpu: bool) -> int:
    """On an accelerator, the paper's whole batch."""
    on_a_cpu, elsewhere = (8, 128) if image_size <= 224 else (1, 32)
    return on_a_cpu if on_cpu else elsewhere


def _config(image_size: int, num_devices: int, batch_size: int, settings: Mapping[str, Any]) -> ConfigDict:
    config = default_config()
    config.update_from_flattened_dict(settings)
    config.data.image_size = image_size
    config.train.update(
        batch_size=batch_size * num_devices,
        group_size=math.gcd(batch_size, _GROUP),
        num_devices=num_devices,
        epochs=3,
    )
    check_config(config)
    devices.make_mesh(num_devices)  # refuses a wrong count before anything is measured
    return config

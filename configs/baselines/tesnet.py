"""TesNet on DINOv2 with three inserted blocks, on CUB.

pdisco train --config=baselines/tesnet
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("tesnet")
    config.data.name = "cub"
    return config

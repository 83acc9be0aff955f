"""Region grouping (Huang and Li) on ResNet-101, on CUB: its authors' recipe.

pdisco train --config=baselines/huang
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("huang")
    config.data.name = "cub"
    return config

"""ProtoPNet on DINOv2 with three inserted blocks, on CUB. It stops after its first projection and last layer.

pdisco train --config=baselines/protopnet
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("protopnet")
    config.data.name = "cub"
    return config

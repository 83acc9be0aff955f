"""TesNet on DINOv2 with three inserted blocks, on CUB.

pdisco train --config=baselines/tesnet
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("baselines/protopnet")
    config.method = "tesnet"
    config.train.epochs = 15
    return config

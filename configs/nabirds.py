"""PDiscoFormer on NABirds: the authors' recipe, which they ran with K = 4, 8 and 11.

pdisco train --config=nabirds --data nabirds
"""

from ml_collections import ConfigDict

from pdisco_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "nabirds"
    config.data.image_size = 518
    config.train.batch_size = 32
    config.train.group_size = 8
    return config

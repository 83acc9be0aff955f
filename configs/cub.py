"""PDiscoFormer on CUB-200-2011: the paper's recipe.

    pdisco train --config=cub

The paper reports, at K = 8: keypoint error 5.99, NMI 69.87, ARI 43.49, top-1 88.79.
It also uses K = 4 and 16.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cub", image_size=518)
    config.train.update(batch_size=32, group_size=8)
    return config

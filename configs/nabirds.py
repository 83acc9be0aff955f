"""PDiscoFormer on NABirds: the authors' recipe, which they ran with K = 4, 8 and 11.

    pdisco train --config=nabirds --data nabirds

Their repository reports, at K = 8: keypoint error 8.84, NMI 60.39, ARI 46.74, top-1 88.72.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="nabirds", image_size=518)
    config.train.update(batch_size=32, group_size=8)
    return config

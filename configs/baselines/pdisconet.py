"""PDiscoNet on a ViT, on CUB. Its training is unpublished: this is its losses with PDiscoFormer's schedule.

    pdisco train --config=baselines/pdisconet

PDiscoFormer's paper reports, at K = 8: keypoint error 6.34, NMI 65.01, ARI 37.90, top-1 86.95.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("pdisconet")
    config.data.update(name="cub", image_size=518)
    config.train.update(batch_size=32, group_size=8)
    return config

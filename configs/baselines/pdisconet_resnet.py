"""PDiscoNet on ResNet-101, on CUB: its authors' recipe.

    pdisco train --config=baselines/pdisconet_resnet

PDiscoFormer's paper reports, at K = 8: keypoint error 8.52, NMI 50.08, ARI 26.96, top-1 86.72.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("pdisconet_resnet")
    config.data.name = "cub"
    return config

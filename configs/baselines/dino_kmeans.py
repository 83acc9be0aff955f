"""DINO k-means on CUB, in a variant: on DINOv2's keys, and with no CRF. It has no classifier.

pdisco train --config=baselines/dino_kmeans
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("dino_kmeans")
    config.data.update(name="cub", image_size=518)
    return config

"""DINO k-means on CUB, in a variant: on DINOv2's keys, and with no CRF. It has no classifier.

pdisco train --config=baselines/dino_kmeans
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("cub")
    config.method = "dino_kmeans"
    config.train.epochs = 0
    config.model.update(backbone_mode="frozen", backbone_output="keys", start="clustered")
    return config

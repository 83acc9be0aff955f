"""DINO k-means on CUB, on the keys of its paper's ViT-S/8. It has no classifier.

pdisco train --config=baselines/dino_kmeans
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("dino_kmeans")
    config.data.update(name="cub", image_size=224)
    config.model.backbone = "timm/vit_small_patch8_224.dino"
    return config

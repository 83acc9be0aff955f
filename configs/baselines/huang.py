"""Region grouping (Huang and Li) on ResNet-101, on CUB: its authors' recipe.

pdisco train --config=baselines/huang
"""

from ml_collections import ConfigDict

from pdisco_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.method = "huang"
    config.data.update(name="cub", image_size=448, augmentation="crop", brightness=0.1)
    config.model.update(
        backbone="timm/resnet101.tv_in1k", backbone_mode="full", backbone_output="stage3", num_parts=5
    )
    config.optimizer.update(name="sgd", schedule="cosine", l2=5e-4, clip_norm=0.0)
    config.optimizer.rates.update(backbone=5e-4, prototypes=1e-2, classifier=1e-2)
    config.train.update(epochs=150, batch_size=16, group_size=1)
    return config

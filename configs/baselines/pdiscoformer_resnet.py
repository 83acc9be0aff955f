"""PDiscoFormer's head and losses on ResNet-101, on CUB, with PDiscoNet's rate for the backbone.

    pdisco train --config=baselines/pdiscoformer_resnet

The paper reports, at K = 8: keypoint error 8.27, NMI 44.59, ARI 25.63, top-1 84.25.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cub", image_size=448)
    config.model.update(backbone="timm/resnet101.tv2_in1k", backbone_mode="full", backbone_output="joined")
    config.optimizer.rates.backbone = 1e-4
    config.train.update(batch_size=32, group_size=8)
    return config

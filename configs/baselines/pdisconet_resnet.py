"""PDiscoNet on ResNet-101, on CUB: its authors' recipe.

    pdisco train --config=baselines/pdisconet_resnet

PDiscoFormer's paper reports, at K = 8: keypoint error 8.52, NMI 50.08, ARI 26.96, top-1 86.72.
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("baselines/pdisconet")
    config.method = "pdisconet_resnet"
    config.data.update(image_size=448, normalise=False, brightness=0.1)
    config.model.update(
        backbone="timm/resnet101.tv2_in1k", backbone_mode="full", backbone_output="joined_at_corners"
    )
    config.optimizer.update(drop_every=5, clip_norm=0.0)
    config.optimizer.rates.update(backbone=1e-4, prototypes=1e-4)
    config.train.update(batch_size=16, group_size=16)
    return config

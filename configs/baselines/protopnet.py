"""ProtoPNet on DINOv2 with three inserted blocks, on CUB. It stops after its first projection and last layer.

pdisco train --config=baselines/protopnet
"""

from ml_collections import ConfigDict

from pdisco_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.method = "protopnet"
    config.data.update(name="cub", framing="box", augmentation="distort", passes=40)
    config.model.update(backbone_mode="frozen", inserted_blocks=3, num_parts=5)
    config.optimizer.update(drop_every=5, drop_to=0.1, l2=1e-3, clip_norm=0.0, reference_batch=80)
    config.optimizer.rates.update(backbone=1e-4, adapter=3e-3, prototypes=3e-3, classifier=1e-4)
    config.train.update(first_epochs=5, epochs=6, project_after=6, epochs_after_projection=20)
    config.train.update(batch_size=80, group_size=1, accumulation_steps=1)
    return config

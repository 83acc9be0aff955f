"""Your own photos, in a folder for each class, with the fast recipe.

The backbone is frozen, and there is no augmentation. The run fits a localiser and a refiner, and clusters the
parts, which then stay fixed. Gradients train only the classifier and its modulation.
Its settings are `PDiscoFormer.variants["fast"]`.

pdisco train --config=folder --config.data.dir=PHOTOS
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config().apply("fast")
    config.data.update(validation_fraction=0.2, repeat_small_classes=True)
    config.model.backbone = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
    return config

"""Non-parametric part prototypes on your own photos, in a folder for each class, with the fast recipe.

pdisco train --config=prototypes_folder --data PHOTOS
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("prototypes").apply("fast")
    config.data.update(validation_fraction=0.2, repeat_small_classes=True)
    config.model.backbone = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
    return config

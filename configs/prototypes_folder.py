"""Non-parametric part prototypes on your own photos, in a folder for each class, with the fast recipe.

pdisco train --config=prototypes_folder --data PHOTOS
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("prototypes_cub:fast")
    config.data.update(name="", validation_fraction=0.2, repeat_small_classes=True)
    config.model.backbone = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
    config.model.foreground = "clustered"  # one principal component cannot serve unlike classes
    return config

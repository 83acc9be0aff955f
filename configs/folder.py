"""Your own photos, in a folder for each class, with the fast recipe.

pdisco train --config=folder --config.data.dir=PHOTOS
"""

from ml_collections import ConfigDict

from pdisco_jax.config import default_config
from pdisco_jax.config_files import variants_of


def get_config() -> ConfigDict:
    config = default_config()
    config.update_from_flattened_dict(variants_of(config.method)["fast"])
    config.data.validation_fraction = 0.2
    config.data.repeat_small_classes = True
    config.model.backbone = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
    return config

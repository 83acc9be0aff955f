"""A first run: drawn birds, a pretrained ViT-S and the fast recipe. It takes under a minute on two cores.

make demo
"""

from ml_collections import ConfigDict

from pdisco_jax.config import default_config
from pdisco_jax.config_files import variants_of


def get_config() -> ConfigDict:
    config = default_config()
    config.update_from_flattened_dict(variants_of(config.method)["fast"])
    config.data.name = "creatures"
    config.model.backbone = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
    config.model.num_parts = 6
    return config

"""A first run: drawn birds, a pretrained ViT-S and the fast recipe. It takes a minute or two on two cores.

make demo
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config().apply("fast")
    config.data.name = "creatures"
    config.model.update(backbone="timm/vit_small_patch14_reg4_dinov2.lvd142m", num_parts=6)
    return config

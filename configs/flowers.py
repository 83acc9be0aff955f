"""PDiscoFormer on Oxford Flowers-102: the paper's recipe.

    pdisco train --config=flowers

The paper reports, at K = 2: foreground IoU 73.62, top-1 99.61. It also uses K = 4 and 8.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.name = "flowers"
    config.model.num_parts = 2
    return config

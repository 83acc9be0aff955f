"""Non-parametric part prototypes on CUB-200-2011: the authors' recipe.

    pdisco train --config=prototypes_cub

The supplement reports, at K = 5: consistency 66.40, stability 82.97, distinctiveness 94.45, top-1 90.82.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("prototypes")
    config.data.name = "cub"
    return config

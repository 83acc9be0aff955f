"""Non-parametric part prototypes on Stanford Cars: the authors' recipe.

    pdisco train --config=prototypes_cars --data stanford_cars

The supplement reports top-1 93.63 at K = 5.
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("prototypes_cub")
    config.data.update(name="cars", augment=False, passes=1)
    return config

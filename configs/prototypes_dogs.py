"""Non-parametric part prototypes on Stanford Dogs: the authors' recipe.

    pdisco train --config=prototypes_dogs --data stanford_dogs

The supplement reports top-1 88.59 at K = 5.
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("prototypes_cub")
    config.data.update(name="dogs", augment=False, passes=1)
    return config

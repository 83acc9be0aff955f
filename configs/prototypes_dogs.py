"""Non-parametric part prototypes on Stanford Dogs: the authors' recipe.

    pdisco train --config=prototypes_dogs --data stanford_dogs

The supplement reports top-1 88.59 at K = 5.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("prototypes")
    config.data.update(name="dogs", augment=False, passes=1)
    return config

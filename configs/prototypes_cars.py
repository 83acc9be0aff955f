"""Non-parametric part prototypes on Stanford Cars: the authors' recipe.

    pdisco train --config=prototypes_cars --data stanford_cars

The supplement reports top-1 93.63 at K = 5.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config("prototypes")
    config.data.update(name="cars", augment=False, passes=1)
    return config

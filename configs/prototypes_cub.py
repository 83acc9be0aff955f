"""Non-parametric part prototypes on CUB-200-2011: the authors' recipe.

    pdisco train --config=prototypes_cub

The supplement reports, at K = 5: consistency 66.40, stability 82.97, distinctiveness 94.45, top-1 90.82.
"""

from ml_collections import ConfigDict

from pdisco_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.method = "prototypes"
    config.data.update(name="cub", framing="box", augmentation="distort", passes=40)
    config.model.update(backbone_mode="frozen", inserted_blocks=1, num_parts=5, temperature=0.2)
    config.optimizer.update(schedule="constant", restarts=True, clip_norm=0.0, reference_batch=128)
    config.optimizer.rates.update(backbone=1e-4, classifier=1e-6)
    config.train.update(first_epochs=1, epochs=5, group_size=1)
    return config

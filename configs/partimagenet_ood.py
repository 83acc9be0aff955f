"""PDiscoFormer on PartImageNet OOD: the paper's recipe.

    pdisco train --config=partimagenet_ood --data PartImageNet_OOD

The paper reports, at K = 25: NMI 44.71, ARI 59.27, top-1 90.77. It also uses K = 8 and 50.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.name = "partimagenet_ood"
    config.model.num_parts = 25
    return config

"""PDiscoFormer on PartImageNet Seg: the paper's recipe.

    pdisco train --config=partimagenet_seg --data PartImageNet

The paper reports, at K = 25: NMI 43.18, ARI 64.61, top-1 88.15. It also uses K = 8, 16, 41 and 50.
"""

from pdisco_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="partimagenet_seg", train_on_validation=True)
    config.model.num_parts = 25
    return config

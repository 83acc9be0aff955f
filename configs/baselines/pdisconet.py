"""PDiscoNet on a ViT, on CUB. Its training is unpublished: this is its losses with PDiscoFormer's schedule.

    pdisco train --config=baselines/pdisconet

PDiscoFormer's paper reports, at K = 8: keypoint error 6.34, NMI 65.01, ARI 37.90, top-1 86.95.
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("cub")
    config.method = "pdisconet"
    config.model.update(modulation="scale", gumbel=False)
    config.loss.update(
        classification=2.0, concentration=1000.0, background=0.0, entropy=0.0, total_variation=0.0
    )
    config.optimizer.rates.classifier = 1e-3
    return config

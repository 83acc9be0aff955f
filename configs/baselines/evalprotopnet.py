"""EvalProtoPNet on DINOv2 with three inserted blocks, on CUB.

pdisco train --config=baselines/evalprotopnet
"""

from ml_collections import ConfigDict

from pdisco_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("baselines/protopnet")
    config.method = "evalprotopnet"
    config.optimizer.update(drop_every=3, drop_to=0.2)
    config.optimizer.rates.classifier = 1e-6
    config.train.update(epochs=7, project_after=0, epochs_after_projection=0)
    return config

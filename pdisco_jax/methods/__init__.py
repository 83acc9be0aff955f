"""The part discovery methods, by the name that configs and model folders use."""

import pkgutil

from ml_collections import ConfigDict

from pdisco_jax.backbones import Spec
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import METHODS
from pdisco_jax.methods.base import Method, Task


def method_type(name: str) -> type[Method]:
    """A method is imported only when it is used."""
    return pkgutil.resolve_name(f"{__name__}.{METHODS[name]}")


def make_method(config: ConfigDict, spec: Spec, task: Task) -> Method:
    compute = choose_compute(spec, config.model.precision, config.model.attention, config.train.remat)
    return method_type(config.method)(config, spec.module(compute), task)

"""The part discovery methods, by the name that configs and model folders use."""

from ml_collections import ConfigDict

from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.backbones.vit import ViT, ViTSpec
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer

METHODS: dict[str, type[Method]] = {"pdiscoformer": PDiscoFormer}


def make_method(config: ConfigDict, spec: ViTSpec, num_classes: int) -> Method:
    model = config.model
    compute = choose_compute(
        model.precision, model.attention, tokens=spec.tokens, heads=spec.heads, remat=config.train.remat
    )
    return METHODS[config.method](config, ViT(spec, compute), num_classes)

"""Networks that turn images into grids of tokens."""

from pdisco_jax.backbones.resnet import ResNet, ResNetSpec
from pdisco_jax.backbones.vit import ViT, ViTSpec

Spec = ViTSpec | ResNetSpec
Module = ViT | ResNet

SPECS: dict[str, type[Spec]] = {spec.kind: spec for spec in (ViTSpec, ResNetSpec)}

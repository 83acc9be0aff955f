"""The part discovery methods, by the name that configs and model folders use."""

from pdisco_jax.methods.base import Method
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer

METHODS: dict[str, type[Method]] = {"pdiscoformer": PDiscoFormer}

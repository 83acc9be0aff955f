"""Opens backbones and models from wherever users keep them."""

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.methods.base import Params
from pdisco_jax.weights import authors, dinov2, key_table
from pdisco_jax.weights.model import Model
from pdisco_jax.weights.tensors import locate, read_tensors


def load_backbone(source: str) -> tuple[ViTSpec, Params]:
    """DINOv2 from a path or a Hugging Face id, at the grid that it was saved with."""
    tensors = dinov2.to_timm_layout(read_tensors(locate(source)))
    spec = dinov2.infer_spec(tensors)
    return spec, key_table.from_torch(dinov2.key_table(spec), tensors)


def load_model(source: str) -> Model:
    return authors.from_torch(read_tensors(locate(source)))

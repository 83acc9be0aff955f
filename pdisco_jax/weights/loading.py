"""Opens backbones and models from wherever users keep them."""

import re
from typing import NamedTuple

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path
from pdisco_jax.methods.base import Params
from pdisco_jax.weights import authors, dinov2, key_table
from pdisco_jax.weights.model import CONFIG_FILE, MODEL_FOLDER, Model, is_ours, read_model
from pdisco_jax.weights.tensors import locate, read_tensors

# What DistributedDataParallel, weight averaging and torch.compile put before every key.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


class Backbone(NamedTuple):
    spec: ViTSpec
    params: Params


def load_weights(source: str) -> Model | Backbone:
    """Opens a run, a model folder, a PyTorch checkpoint or a Hugging Face id."""
    folder = as_path(source)
    if is_ours(folder / MODEL_FOLDER / CONFIG_FILE):
        return read_model(folder / MODEL_FOLDER)
    if (folder / "checkpoints").exists() and is_ours(folder / CONFIG_FILE):
        raise UserError(f"The run in {folder} has not finished. Run its training command again.")
    file = locate(source)
    tensors = read_tensors(file)
    if any(name.startswith("backbone/") for name in tensors):
        return read_model(file.parent, tensors)
    tensors = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    if authors.has_head(tensors):
        return authors.from_torch(tensors)
    tensors = dinov2.to_timm_layout(tensors)
    spec = dinov2.infer_spec(tensors)
    return Backbone(spec, key_table.from_torch(dinov2.key_table(spec), tensors))


def load_backbone(source: str) -> Backbone:
    """DINOv2, or a model's own backbone, at the grid that it was saved with."""
    weights = load_weights(source)
    if isinstance(weights, Backbone):
        return weights
    return Backbone(weights.backbone, {n: x for n, x in weights.params.items() if n.startswith("backbone/")})


def load_model(source: str) -> Model:
    weights = load_weights(source)
    if isinstance(weights, Backbone):
        raise UserError(f"{source} is a backbone with no part head. Train a model on it with `pdisco train`.")
    return weights

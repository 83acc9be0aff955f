"""Opens backbones and models from wherever users keep them."""

import re

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from pdisco_jax.weights import authors, prototype_authors
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.model import CONFIG_FILE, MODEL_FOLDER, Model, is_ours, read_model
from pdisco_jax.weights.tensors import locate, read_tensors

# What DistributedDataParallel, weight averaging and torch.compile put before every key.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


def load_weights(source: str, method: str | None = None) -> Model | Backbone:
    """Opens a run, a model folder, a PyTorch checkpoint or a Hugging Face id. `method` is the user's own."""
    folder = as_path(source)
    if is_ours(folder / MODEL_FOLDER / CONFIG_FILE):
        return read_model(folder / MODEL_FOLDER, method)
    if (folder / "checkpoints").exists() and is_ours(folder / CONFIG_FILE):
        raise UserError(f"The run in {folder} has not finished. Run its training command again.")
    file = locate(source)
    tensors = read_tensors(file)
    if any(name.startswith("backbone/") for name in tensors):
        return read_model(file.parent, method, tensors)
    tensors = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    for layout in (authors, prototype_authors):
        if layout.has_head(tensors):
            return layout.from_torch(tensors)
    return Backbone.from_torch(tensors)


def load_model(source: str, method: str | None = None) -> Model:
    weights = load_weights(source, method)
    if isinstance(weights, Backbone):
        raise UserError(f"{source} is a backbone with no part head. Train a model on it with `pdisco train`.")
    return weights

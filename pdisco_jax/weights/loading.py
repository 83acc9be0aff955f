"""Opens backbones and models from wherever users keep them."""

from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from pdisco_jax.weights import authors, prototype_authors
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.checkpoint import network_in
from pdisco_jax.weights.formats import CONFIG_FILE, MODEL_FOLDER, is_ours
from pdisco_jax.weights.model import read_model
from pdisco_jax.weights.settings import Settings
from pdisco_jax.weights.tensors import is_hub_id, locate, read_tensors


def load_weights(source: str, method: str | None = None) -> PartModel | Backbone:
    """Opens a run, a model folder, a PyTorch checkpoint or a Hugging Face id. `method` is the user's own."""
    source, choice = split_choice(source)
    folder = as_path(source)
    if is_ours(folder / MODEL_FOLDER / CONFIG_FILE):
        return read_model(folder / MODEL_FOLDER, method)
    if (folder / "checkpoints").exists() and is_ours(folder / CONFIG_FILE):
        raise UserError(f"The run in {folder} has not finished. Run its training command again.")
    file = locate(source)
    tensors = read_tensors(file)
    if any(name.startswith("backbone/") for name in tensors):
        return read_model(file.parent, method, tensors)
    tensors, settings = network_in(tensors, choice), Settings.beside(file, source * is_hub_id(source))
    if authors.has_head(tensors):
        return authors.from_torch(tensors, settings)
    return (
        prototype_authors.from_torch(tensors)
        if prototype_authors.has_head(tensors)
        else Backbone.from_torch(tensors, settings)
    )


def split_choice(source: str) -> tuple[str, str]:
    """The checkpoint, and which of its networks is wanted, as in FILE#student."""
    path, mark, choice = source.rpartition("#")
    return (path, choice) if mark and not as_path(source).exists() else (source, "")


def load_model(source: str, method: str | None = None) -> PartModel:
    weights = load_weights(source, method)
    if isinstance(weights, Backbone):
        raise UserError(f"{source} is a backbone with no part head. Train a model on it with `pdisco train`.")
    return weights

"""Finds and reads files of named tensors."""

import re

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path

WEIGHTS_FILE = "model.safetensors"

Tensors = dict[str, np.ndarray]


def locate(source: str) -> epath.Path:
    """The weights file of a path or a Hugging Face id."""
    path = as_path(source)
    if path.is_dir():
        path /= WEIGHTS_FILE
    elif not path.exists() and _could_be_hub_id(source):
        return _download(source)
    if not path.exists():
        raise UserError(f"There is no file {path}. Give a checkpoint, its folder or a Hugging Face id.")
    return path


def _could_be_hub_id(source: str) -> bool:
    is_file_name = source.endswith((".safetensors", ".pt", ".pth", ".bin"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not is_file_name


def _download(repository: str) -> epath.Path:
    import huggingface_hub

    # A copy in the hub's cache is used as it is: that needs no network, and the weights never change under a run.
    cached = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    try:
        return epath.Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE)
        )
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise UserError(
            f"{repository} is not a path, and its {WEIGHTS_FILE} could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the network."
        ) from error


def read_tensors(path: epath.Path) -> Tensors:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is cut short or is not a safetensors file ({error}). Fetch it again."
        ) from error


def write_tensors(path: epath.Path, tensors: Tensors) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    path.write_bytes(safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in tensors.items()}))

"""Finds and reads files of named tensors."""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path, atomically
from pdisco_jax.weights import torch_files

WEIGHTS_FILE = "model.safetensors"
TORCH_SUFFIXES = (".pt", ".pth", ".bin")
FILE_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
# safetensors' own NumPy reader lacks bfloat16.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16", "I64": "<i8"}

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
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not source.lower().endswith(FILE_SUFFIXES)


def _download(repository: str) -> epath.Path:
    import huggingface_hub

    # A copy in the hub's cache is used as it is: it needs no network, and never changes under a run.
    cached = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    try:
        path = (
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE)
        )
        return epath.Path(path)
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise UserError(
            f"{repository} is no file or folder here, and its {WEIGHTS_FILE} could not be fetched from "
            f"Hugging Face ({type(error).__name__}). Check the name and the network."
        ) from error


def read_tensors(path: epath.Path) -> Tensors:
    """Reads a safetensors file or, with PyTorch installed, one of its own."""
    if path.suffix.lower() in TORCH_SUFFIXES:
        return torch_files.read(path)
    try:
        stored = safetensors.deserialize(path.read_bytes())
        return {
            name: np.frombuffer(x["data"], jnp.dtype(_DTYPES[x["dtype"]])).reshape(x["shape"])
            for name, x in stored
        }
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is cut short or is not safetensors ({error}). Fetch it again.") from error
    except KeyError as error:
        raise UserError(f"{path} holds {error} tensors. Save it in floating point.") from error


def write_tensors(path: epath.Path, tensors: Tensors, hparams: dict[str, Any] | None = None) -> None:
    # Both formats write an array's memory as it lies, whatever its strides.
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    for_torch = path.suffix.lower() in TORCH_SUFFIXES
    content = torch_files.encode(tensors, hparams) if for_torch else safetensors.numpy.save(tensors)
    with atomically(path) as draft:
        draft.write_bytes(content)

"""Finds and reads files of named tensors."""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, atomically, read_json
from pdisco_jax.weights import hub, torch_files

WEIGHTS_FILE = "model.safetensors"
_USUAL_FILES = [name + index for name in (WEIGHTS_FILE, "pytorch_model.bin") for index in ("", ".index.json")]
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
FILE_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
# safetensors' own NumPy reader lacks bfloat16.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16", "BOOL": "?"}
_DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}

Tensors = dict[str, np.ndarray]


def locate(source: str) -> epath.Path:
    """The weights file, or the index of shards, of a path or a Hugging Face id."""
    path = as_path(source)
    if is_hub_id(source):
        return hub.download(source, _USUAL_FILES)
    if not path.exists():
        raise UserError(f"There is no file {path}. Give a checkpoint, its folder or a Hugging Face id.")
    if not path.is_dir():
        indices = [x for x in path.parent.glob("*.index.json") if re.search(r"-\d+-of-\d+\.", path.name)]
        return next((x for x in indices if path.name in read_json(x)["weight_map"].values()), path)
    usual = [path / name for name in _USUAL_FILES if (path / name).exists()]
    files = usual[:1] or [x for x in path.iterdir() if x.suffix.lower() in FILE_SUFFIXES and x.name[0] != "."]
    if len(files) != 1:
        names = f", one of {some_of(x.name for x in files)}" * bool(files)
        raise UserError(f"{path} has no {WEIGHTS_FILE}. Give the checkpoint's file{names}.")
    return files[0]


def is_hub_id(source: str) -> bool:
    return bool(hub.ID.fullmatch(source)) and not (
        source.lower().endswith(FILE_SUFFIXES) or as_path(source).exists()
    )


def read_tensors(path: epath.Path) -> Tensors:
    """Reads an index of shards, or by its content safetensors or a file of PyTorch's."""
    if path.name.endswith(".index.json"):
        shards = sorted(
            {path.parent / epath.Path(name).name for name in read_json(path)["weight_map"].values()}
        )
        if missing := [shard.name for shard in shards if not shard.exists()]:
            raise UserError(f"{path} lists {some_of(missing)}, which is missing. Fetch it again.")
        return {key: x for shard in shards for key, x in read_tensors(shard).items()}
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only a pointer to the weights. Run `git lfs pull` there.")
    if content[8:9] != b"{" and content.startswith((b"PK", b"\x80")):  # a zip archive, or a pickle
        return torch_files.read(content, path)
    try:
        stored = safetensors.deserialize(content)
        return {
            name: np.frombuffer(x["data"], jnp.dtype(_DTYPES[x["dtype"]])).reshape(x["shape"])
            for name, x in stored
        }
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is cut short, or is neither safetensors nor PyTorch's ({error}). Fetch it again."
        ) from error
    except KeyError as error:
        raise UserError(f"{path} holds {error} tensors. Save it in floating point.") from error


def write_tensors(path: epath.Path, tensors: Tensors, under: str = "", **beside: Any) -> None:
    """In a PyTorch file, the state dict may lie `under` a key, with other entries `beside` it."""
    # Both formats write an array's memory as it lies, whatever its strides.
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    for_torch = path.suffix.lower() in TORCH_SUFFIXES
    content = torch_files.encode(tensors, under, beside) if for_torch else safetensors.numpy.save(tensors)
    with atomically(path) as draft:
        draft.write_bytes(content)

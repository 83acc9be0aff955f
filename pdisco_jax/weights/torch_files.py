"""PyTorch's own file format, which only PyTorch can read safely."""

import io
import pickle
from types import ModuleType
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.runtime.errors import UserError

HPARAMS = "hparams."  # before each number among a checkpoint's settings

_OLDEST_SAFE = "2.10"  # older releases can run a file's code even with weights_only=True


def read(path: epath.Path) -> dict[str, np.ndarray]:
    """A bare state dict, or the one in a training snapshot of the authors'."""
    torch, file = _import_torch(), io.BytesIO(path.read_bytes())
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged or holds more than tensors, so it cannot be opened safely. "
            "Where it was made, save the model's state dict alone."
        ) from error
    except Exception as error:  # A damaged file fails in the zip reader, the unpickler or the storage.
        raise UserError(f"{path} is cut short or is not a PyTorch file. Fetch it again.") from error
    state = stored.get("model_state", stored.get("state_dict", stored)) if isinstance(stored, dict) else None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise UserError(f"{path} holds no state dict, either bare or under `model_state` or `state_dict`.")
    settings = stored["hparams"] if "prototypes" in state and isinstance(stored.get("hparams"), dict) else {}
    numbers = {HPARAMS + key: np.array(x) for key, x in settings.items() if isinstance(x, int | float)}
    return {key: tensor.detach().float().numpy() for key, tensor in state.items()} | numbers


def encode(tensors: dict[str, np.ndarray], hparams: dict[str, Any] | None = None) -> bytes:
    torch, file = _import_torch(), io.BytesIO()
    state = {key: torch.tensor(array) for key, array in tensors.items()}
    torch.save({"state_dict": state, "hparams": hparams} if hparams else state, file)
    return file.getvalue()


def _import_torch() -> ModuleType:
    cure = "Install the 'torch' extra, or use safetensors."
    try:
        import torch
    except ImportError:
        raise UserError(f"A .pt, .pth or .bin file needs PyTorch. {cure}") from None
    if torch.__version__ < _OLDEST_SAFE:  # PyTorch's version string compares as a version
        raise UserError(f"PyTorch {torch.__version__} cannot open files safely: {_OLDEST_SAFE} can. {cure}")
    return torch

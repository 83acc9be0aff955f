"""PyTorch's own file format, which only PyTorch can read safely."""

import collections
import io
import pickle
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.runtime.errors import UserError

HPARAMS = "hparams."  # before each number among a checkpoint's settings

_OLDEST_SAFE = "2.10"  # older releases can run a file's code even with weights_only=True


class _Inert:
    """Stands in for a harmless type whose values we do not need, so that none of its code runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _empty(*_: object) -> dict:
    return {}


# What trainers save beside their weights: settings, scores and paths.
_STAND_INS: dict[Any, list[str]] = {
    _Inert: [
        *(
            "argparse.Namespace",
            "types.SimpleNamespace",
            "typing.Any",
            "datetime.datetime",
            "datetime.timedelta",
        ),
        *(f"numpy.{x}core.multiarray.{y}" for x in ("", "_") for y in ("scalar", "_reconstruct")),
        *("numpy.ndarray", "numpy.dtype"),
        *(f"pathlib.{x}{y}Path" for x in ("", "_local.") for y in ("Posix", "Windows")),
        *(f"builtins.{x}" for x in ("dict", "list", "int", "float", "str", "bool")),
        *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig", "omegaconf.nodes.AnyNode"),
        *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata"),
    ],
    _empty: ["collections.defaultdict"],
    collections.OrderedDict: [
        *(f"{x}.utilities.data.AttributeDict" for x in ("lightning.fabric", "lightning_fabric")),
        *(f"{x}.utilities.parsing.AttributeDict" for x in ("lightning.pytorch", "pytorch_lightning")),
        *("yacs.config.CfgNode", "easydict.EasyDict"),
    ],
}


def read(content: bytes, path: epath.Path) -> dict[str, np.ndarray]:
    """Every tensor in nested dicts, under its dotted path, and the numbers among `hparams`."""
    torch = _import_torch()
    try:
        with torch.serialization.safe_globals(
            [(x, name) for x, names in _STAND_INS.items() for name in names]
        ):
            stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds {named[1] if named else 'more than tensors'}, so it cannot be opened safely. "
            "Where it was made, save the model's state dict alone."
        ) from error
    except Exception as error:  # A damaged file fails in the zip reader, the unpickler or the storage.
        raise UserError(
            f"{path} is cut short, or is a zip file that holds no state dict. Fetch it again."
        ) from error

    def entries(value: Any, key: str) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(value, Mapping):
            for name in [name for name in value if isinstance(name, str)]:  # an optimiser numbers its state
                yield from entries(value[name], f"{key}.{name}" if key else name)
        elif torch.is_tensor(value) and value.layout == torch.strided:
            yield key, value.detach().float().numpy()
        elif key.startswith(HPARAMS) and isinstance(value, int | float):
            yield key, np.array(value)

    return dict(entries(stored, ""))


def encode(tensors: dict[str, np.ndarray], under: str, beside: dict[str, Any]) -> bytes:
    torch, file = _import_torch(), io.BytesIO()
    state = {key: torch.tensor(array) for key, array in tensors.items()}
    torch.save({under: state, **beside} if under else state, file)
    return file.getvalue()


def _import_torch() -> ModuleType:
    cure = "Install the 'torch' extra, or use safetensors."
    try:
        import torch
    except ImportError:
        raise UserError(f"A file of PyTorch's needs PyTorch. {cure}") from None
    if torch.__version__ < _OLDEST_SAFE:  # PyTorch's version string compares as a version
        raise UserError(f"PyTorch {torch.__version__} cannot open files safely: {_OLDEST_SAFE} can. {cure}")
    return torch

"""Finds a method's class by the name that configs and model folders use."""

import pkgutil
import sys
from typing import Any

from pdisco_jax.runtime.errors import UserError

# Each method's class under `methods/`.
METHODS = {
    "pdiscoformer": "pdiscoformer.method:PDiscoFormer",
    "prototypes": "prototypes.method:PartPrototypes",
    "pdisconet": "baselines.pdisconet:PDiscoNet",
    "pdisconet_resnet": "baselines.pdisconet:OriginalPDiscoNet",
    "dino_kmeans": "baselines.dino_kmeans:DinoKMeans",
    "huang": "baselines.huang:RegionGrouping",
    "protopnet": "baselines.protopnet:ProtoPNet",
    "tesnet": "baselines.tesnet:TesNet",
    "evalprotopnet": "baselines.evalprotopnet:EvalProtoPNet",
}
_PACKAGE = "pdisco_jax.methods."
_defined: dict[str, Any] = {}  # every subclass of `Method` that Python has seen


def register(method: type) -> None:
    _defined[name_of(method)] = method


def name_of(method: type) -> str:
    path = f"{method.__module__}:{method.__qualname__}"
    return next((name for name, inner in METHODS.items() if _PACKAGE + inner == path), path)


def import_method(name: str | type) -> Any:
    """The class that the user names: a bundled method, `my_module:MyMethod`, or the class itself."""
    if isinstance(name, str) and name not in _defined:
        if name not in METHODS and ":" not in name:
            raise UserError(f"method is {name!r}. Choose from {', '.join(METHODS)}, or give MODULE:CLASS.")
        search_in("")  # the `pdisco` script, unlike `python`, leaves the working directory out
        try:
            name = pkgutil.resolve_name(_PACKAGE + METHODS[name] if name in METHODS else name)
        except UserError:
            raise
        except Exception as error:  # The module is the user's program, so what it raises is theirs to mend.
            raise UserError(f"Cannot import the method {name}: {type(error).__name__}: {error}") from error
    if (method := _defined.get(name, name) if isinstance(name, str) else name) not in _defined.values():
        raise UserError(f"{method!r} is no subclass of pdisco_jax.methods.base.Method.")
    return method


def stored_method(name: str) -> Any:
    """The class that a file names. Importing runs code, so a file can choose only among bundled methods."""
    if name not in METHODS and name not in _defined:
        raise UserError(
            f"This model's method is {name!r}, which is not imported on a file's word. If you trust that "
            "code, name it with --method MODULE:CLASS, or in Python import it first."
        )
    return import_method(name)


def search_in(folder: str) -> None:
    """Lets a method's module lie in `folder`. Installed packages still come first."""
    if folder not in sys.path:
        sys.path.append(folder)

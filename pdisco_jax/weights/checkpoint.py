"""Finds the network in a checkpoint by its content, whatever it is wrapped in."""

import logging
import re

from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.weights.backbone import FAMILIES
from pdisco_jax.weights.prototype_authors import BACKBONE
from pdisco_jax.weights.tensors import Tensors
from pdisco_jax.weights.torch_files import HPARAMS

log = logging.getLogger(__name__)

# What torch.compile, FSDP and activation checkpointing put anywhere in a key.
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")
_PREFERRED = re.compile(r"teacher|(?<![a-z])(ema|swa|averaged?)(?![a-z])")


def network_in(tensors: Tensors, choice: str = "") -> Tensors:
    """The tensors under the backbone's prefix, without it. `choice` is a word of that prefix.

    Of several it takes a teacher or averaged weights, which their trainers evaluate, or else the first.
    """
    tensors = {_WRAPPERS.sub("", key): x for key, x in tensors.items()}
    anchor = re.compile(rf"(|.*?\.)(?:{'|'.join(family.ANCHOR for family in FAMILIES.values())})")
    found = [match[1] for key in tensors if (match := anchor.fullmatch(key))]
    if not found:
        raise UserError(
            "The checkpoint holds no known backbone: DINOv2, DINOv3, DINO or a plain ViT, a ResNet, or "
            f"timm's ConvNeXt. It has {some_of(tensors, 5) or 'no tensors'}."
        )
    # Part prototypes lie one level above their backbone.
    found = [y if f"{(y := x.removesuffix(BACKBONE))}prototypes" in tensors else x for x in found]
    names = some_of(prefix.rstrip(".") or "(no prefix)" for prefix in found)
    if not (fitting := [x for x in found if f".{choice.rstrip('.')}." in f".{x}" or not choice]):
        raise UserError(f"The checkpoint has no backbone under {choice!r}. Choose from {names}.")
    prefix = max(fitting, key=lambda prefix: bool(_PREFERRED.search(prefix.lower())))
    others = tuple(x for x in found if x != prefix and x.startswith(prefix))
    taken = {
        key.removeprefix(prefix): x
        for key, x in tensors.items()
        if key.startswith(prefix) and not key.startswith(others)
    }
    if found[1:]:
        log.info(
            "The checkpoint holds %s. For another, add it to the path, as in FILE#%s.",
            names,
            next(x for x in found if x != prefix).rstrip("."),
        )
    if prefix:
        left = {".".join(key.split(".")[:2]) for key in tensors if not key.startswith((prefix, HPARAMS))}
        log.info(
            "Taking %d tensors under %s.%s",
            len(taken),
            prefix.rstrip("."),
            f" Leaving {some_of(left, 5)}." * bool(left),
        )
    numbers = {key: x for key, x in tensors.items() if key.startswith(HPARAMS)}
    return (
        taken | numbers
        if "prototypes" in taken
        else {key: x for key, x in taken.items() if key not in numbers}
    )

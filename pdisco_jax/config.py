"""Every setting with its default, and the checks that a config must pass."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from pdisco_jax.errors import UserError

PATCH_SIZE = 14
MAX_IMAGE_SIZE = 148 * PATCH_SIZE
MAX_PARTS = 254


def default_config() -> ConfigDict:
    """The paper's recipe for its 224-pixel data sets."""
    settings = {
        "seed": 0,
        "method": "pdiscoformer",
        "data": {
            "dir": "",
            "name": "",  # what to download or draw when there is no folder
            "image_size": 224,
            "train_on_validation": False,
            "validation_fraction": 0.0,  # of each class's training images, if there is no such split
            "repeat_small_classes": False,
            "augment": True,
            "cache_gb": 4.0,  # of memory, for a frozen backbone's features
            "threads": 0,  # 0: one for each core
        },
        "model": {
            "backbone": "timm/vit_base_patch14_reg4_dinov2.lvd142m",
            "backbone_mode": "tokens",
            "num_parts": 8,
            "start": "random",
            "modulation": "layer_norm",
            "part_dropout": 0.3,
            "gumbel": True,
            "hard_maps": False,
            "temperature": 1.0,
            "enlargement": 1,
            "precision": "auto",
            "attention": "auto",
        },
        "loss": {
            "classification": 1.0,
            "orthogonality": 1.0,
            "equivariance": 1.0,
            "presence": 1.0,
            "background": 2.0,
            "entropy": 1.0,
            "total_variation": 1.0,
            "concentration": 0.0,
        },
        "optimizer": {
            "rates": {"backbone": 1e-6, "prototypes": 1e-3, "classifier": 1e-2},  # at batch 16
            "schedule": "step",
            "halve_every": 4,  # epochs
            "warmup_epochs": 0.0,
            "weight_decay": 0.0,
            "clip_norm": 2.0,
            "average_decay": 0.0,  # 0: no weight averaging
        },
        "train": {
            "epochs": 28,
            "batch_size": 128,
            "group_size": 32,
            "label_smoothing": 0.0,
            "num_devices": 0,  # 0: all
            "accumulation_steps": 0,  # 0: as many as leave each device one group at a time
            "remat": False,
            "log_every": 10,  # steps
            "review_every": 1,  # epochs between a checkpoint, a picture and a validation
            "checkpoint_minutes": 10.0,  # at most, between checkpoints
            "checkpoint_every": 0,  # steps, for checkpoints between those
        },
    }
    return ConfigDict(settings).lock()


# A run may resume with other values of these. Its data and backbone are compared by content.
FREE_TO_CHANGE = {
    "data.cache_gb",
    "data.dir",
    "data.name",
    "data.threads",
    "model.attention",
    "model.backbone",
    "train.accumulation_steps",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.log_every",
    "train.num_devices",
    "train.remat",
    "train.review_every",
}

CHOICES = {
    "method": ("pdiscoformer",),
    "model.backbone_mode": ("tokens", "frozen", "full"),
    "model.start": ("random", "clustered"),
    "model.modulation": ("layer_norm", "scale", "none"),
    "model.precision": ("auto", "bfloat16", "float32"),
    "model.attention": ("auto", "cudnn", "pallas", "xla"),
    "optimizer.schedule": ("step", "cosine"),
}
_POSITIVE = {
    "data.image_size",
    "model.enlargement",
    "model.num_parts",
    "model.temperature",
    "optimizer.clip_norm",
    "optimizer.halve_every",
    "train.batch_size",
    "train.epochs",
    "train.group_size",
    "train.log_every",
    "train.review_every",
}
_BELOW = {
    "seed": 2**32,
    "data.image_size": MAX_IMAGE_SIZE + 1,
    "data.validation_fraction": 1,
    "model.enlargement": PATCH_SIZE + 1,
    "model.num_parts": MAX_PARTS + 1,
    "model.part_dropout": 1,
    "optimizer.average_decay": 1,
    "train.label_smoothing": 1,
}


def flatten(settings: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under its dotted key."""
    for name, value in settings.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def check_config(config: ConfigDict) -> None:
    for key, value in flatten(config):
        check_setting(key, value)
    _check_image_size(config.data.image_size)
    if config.optimizer.warmup_epochs >= config.train.epochs:
        raise UserError(f"optimizer.warmup_epochs must be less than train.epochs ({config.train.epochs}).")


def check_setting(key: str, value: Any) -> None:
    if key in CHOICES and value not in CHOICES[key]:
        raise UserError(f"{key} is {value!r}. Choose from {', '.join(CHOICES[key])}.")
    if isinstance(value, int | float):
        _check_range(key, value)


def _check_range(key: str, value: float) -> None:
    if not (0 < value < math.inf or (value == 0 and key not in _POSITIVE)):
        raise UserError(f"{key} is {value}. It must be {'above 0' if key in _POSITIVE else '0 or more'}.")
    if value >= _BELOW.get(key, math.inf):
        raise UserError(f"{key} is {value}. It must be below {_BELOW[key]}.")


def _check_image_size(size: int) -> None:
    smallest = 4 * PATCH_SIZE  # the background loss needs more than the centre of a 3 x 3 filter
    if size % PATCH_SIZE or size < smallest:
        nearest = max(round(size / PATCH_SIZE) * PATCH_SIZE, smallest)
        raise UserError(
            f"data.image_size is {size}. It must be a multiple of {PATCH_SIZE}, "
            f"at least {smallest}: try {nearest}."
        )

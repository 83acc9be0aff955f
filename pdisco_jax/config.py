"""Every setting with its default, and the checks that a config must pass."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from pdisco_jax.errors import UserError

PATCH_SIZE = 14
MAX_IMAGE_SIZE = 148 * PATCH_SIZE
MAX_PARTS = 254

# Where each method's class is, under `methods/`.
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


def default_config() -> ConfigDict:
    """PDiscoFormer's recipe for its 224-pixel data sets."""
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
            "framing": "centre",
            "normalise": True,
            "augment": True,
            "augmentation": "turn",
            "brightness": 0.0,
            "passes": 1,  # over the images in an epoch
            "cached_views": 0,  # of each training image; 0: a new one at each use
            "cache_gb": 4.0,  # of memory, for a frozen backbone's features
            "threads": 0,  # 0: threads or processes, to suit the machine
        },
        "model": {
            "backbone": "timm/vit_base_patch14_reg4_dinov2.lvd142m",
            "backbone_mode": "tokens",
            "backbone_output": "final",
            "inserted_blocks": 0,
            "guide": "",  # a second, frozen backbone
            "num_parts": 8,
            "start": "random",
            "modulation": "layer_norm",
            "part_dropout": 0.3,
            "gumbel": True,
            "hard_maps": False,
            "temperature": 1.0,
            "enlargement": 1,
            "foreground": "principal",
            "concepts": False,
            "thumbnails": True,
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
            "contrast": 0.8,
            "concepts": 1.0,
            # The baselines'.
            "shaping": 0.5,
            "cluster": 0.8,
            "separation": 0.08,
            "sparsity": 1e-4,
            "orthonormality": 1e-4,
            "subspace": 1e-7,
            "alignment": 0.5,
        },
        "optimizer": {
            "name": "adam",
            "rates": {
                "backbone": 1e-6,
                "prototypes": 1e-3,
                "modulation": 1e-2,
                "classifier": 1e-2,
                "adapter": 3e-3,
            },
            "reference_batch": 16,  # that the rates are for
            "schedule": "step",
            "drop_every": 4,  # epochs
            "drop_to": 0.5,
            "restarts": False,
            "warmup_epochs": 0.0,
            "weight_decay": 0.0,
            "l2": 0.0,
            "clip_norm": 2.0,  # 0: no clipping
            "average_decay": 0.0,  # 0: no weight averaging
        },
        "train": {
            "epochs": 28,
            "first_epochs": 0,  # of a method's stage before those
            "project_after": 0,  # of those epochs; 0: never
            "epochs_after_projection": 0,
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
    "model.guide",
    "model.thumbnails",
    "train.accumulation_steps",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.log_every",
    "train.num_devices",
    "train.remat",
    "train.review_every",
}

CHOICES = {
    "method": tuple(METHODS),
    "data.framing": ("centre", "box"),
    "data.augmentation": ("turn", "crop", "distort"),
    "model.backbone_output": ("final", "keys", "stage3", "joined", "joined_at_corners"),
    "model.foreground": ("principal", "rollout", "papr", "none", "clustered"),
    "optimizer.name": ("adam", "sgd"),
    "model.backbone_mode": ("tokens", "frozen", "full"),
    "model.start": ("random", "clustered"),
    "model.modulation": ("layer_norm", "scale", "none"),
    "model.precision": ("auto", "bfloat16", "float32"),
    "model.attention": ("auto", "cudnn", "pallas", "xla"),
    "optimizer.schedule": ("step", "cosine", "constant"),
}
_POSITIVE = {
    "data.image_size",
    "model.enlargement",
    "model.num_parts",
    "model.temperature",
    "data.passes",
    "optimizer.drop_every",
    "optimizer.drop_to",
    "optimizer.reference_batch",
    "train.batch_size",
    "train.group_size",
    "train.log_every",
    "train.review_every",
}
_BELOW = {
    "seed": 2**32,
    "data.image_size": MAX_IMAGE_SIZE + 1,
    "data.validation_fraction": 1,
    "data.brightness": 1,
    "data.cached_views": 1001,
    "data.passes": 1001,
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
    check_image_size(config.data.image_size)
    if (batch := config.train.batch_size) % (group := config.train.group_size):
        raise UserError(f"train.batch_size ({batch}) must be a multiple of train.group_size ({group}).")
    if config.data.cached_views and config.model.backbone_mode != "frozen":
        raise UserError("data.cached_views needs model.backbone_mode=frozen.")
    if config.optimizer.restarts and (
        config.optimizer.schedule != "constant" or config.optimizer.warmup_epochs
    ):
        raise UserError("optimizer.restarts would restart the schedule too. Set it to false.")
    if config.optimizer.warmup_epochs >= max(config.train.epochs, 1):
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


def check_image_size(size: int) -> None:
    check_setting("data.image_size", size)
    smallest = 4 * PATCH_SIZE  # the background loss needs more than the centre of a 3 x 3 filter
    if size % PATCH_SIZE or size < smallest:
        nearest = max(round(size / PATCH_SIZE) * PATCH_SIZE, smallest)
        raise UserError(
            f"data.image_size is {size}. It must be a multiple of {PATCH_SIZE}, "
            f"at least {smallest}: try {nearest}."
        )

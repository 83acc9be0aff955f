"""The settings that every method shares. A method declares its own in `Method.settings`."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from pdisco_jax.runtime.errors import UserError

MAX_PARTS = 254


@dataclasses.dataclass(frozen=True)
class Setting:
    """A default, and the values allowed. A number may not be negative."""

    default: Any
    choices: tuple[str, ...] = ()
    positive: bool = False
    below: float = math.inf
    free: bool = False  # a run may resume with another value
    is_backbone: bool = False  # names pretrained weights, which are loaded for the method

    def parse(self, key: str, given: Any) -> Any:
        """The value, from itself or from its text, or an error that names `key`."""
        kind, text = type(self.default), str(given)
        try:
            value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            raise UserError(f"{key} is {text!r}. It must be {expected}.") from None
        if self.choices and value not in self.choices:
            raise UserError(f"{key} is {value!r}. Choose from {', '.join(self.choices)}.")
        if kind in (int, float) and not (0 < value < math.inf or (value == 0 and not self.positive)):
            raise UserError(f"{key} is {value}. It must be {'above 0' if self.positive else '0 or more'}.")
        if kind in (int, float) and value >= self.below:
            raise UserError(f"{key} is {value}. It must be below {self.below}.")
        return value


# docs/configuration.md explains each.
SHARED = {
    "seed": Setting(0, below=2**32),
    "data.dir": Setting("", free=True),
    "data.name": Setting("", free=True),
    "data.masks": Setting("", free=True),  # a path on each line
    "data.teach": Setting("", free=True),  # likewise
    "data.labels": Setting("", free=True),  # likewise
    "data.label_column": Setting("", free=True),
    "data.photo_column": Setting("", free=True),
    "data.layout": Setting("", free=True),
    "data.near_copies": Setting(True, free=True),
    "data.image_size": Setting(224, positive=True, below=2073),
    "data.train_on_validation": Setting(False),
    "data.validation_fraction": Setting(0.0, below=1),
    "data.repeat_small_classes": Setting(False),
    "data.framing": Setting("centre", ("centre", "box")),
    "data.normalise": Setting(True),
    "data.augment": Setting(True),
    "data.augmentation": Setting("turn", ("turn", "crop", "distort")),
    "data.brightness": Setting(0.0, below=1),
    "data.passes": Setting(1, positive=True, below=1001),
    "data.cached_views": Setting(0, below=1001),
    "data.cache_gb": Setting(4.0, free=True),
    "data.threads": Setting(0, free=True),
    "model.backbone": Setting("timm/vit_base_patch14_reg4_dinov2.lvd142m", free=True, is_backbone=True),
    "model.backbone_mode": Setting("tokens", ("tokens", "frozen", "full")),
    "model.backbone_output": Setting("final"),
    "model.inserted_blocks": Setting(0),
    "model.init_from": Setting("", free=True),
    "model.num_parts": Setting(8, positive=True, below=MAX_PARTS + 1),
    "model.second_look": Setting(False),
    "model.enlargement": Setting(1, positive=True, below=15),
    "model.thumbnails": Setting(True, free=True),
    "model.precision": Setting("auto", ("auto", "bfloat16", "float32", "float8")),
    "model.attention": Setting("auto", ("auto", "cudnn", "pallas", "xla"), free=True),
    "loss.classification": Setting(1.0),
    "optimizer.name": Setting("adam", ("adam", "sgd")),
    "optimizer.rates.backbone": Setting(1e-6),
    "optimizer.rates.classifier": Setting(1e-2),
    "optimizer.reference_batch": Setting(16, positive=True),
    "optimizer.schedule": Setting("step", ("step", "cosine", "constant")),
    "optimizer.drop_every": Setting(4, positive=True),
    "optimizer.drop_to": Setting(0.5, positive=True),
    "optimizer.restarts": Setting(False),
    "optimizer.warmup_epochs": Setting(0.0),
    "optimizer.weight_decay": Setting(0.0),
    "optimizer.l2": Setting(0.0),
    "optimizer.clip_norm": Setting(2.0),
    "optimizer.average_decay": Setting(0.0, below=1),
    "train.epochs": Setting(28),
    "train.batch_size": Setting(128, positive=True),
    "train.group_size": Setting(32, positive=True),
    "train.label_smoothing": Setting(0.0, below=1),
    "train.num_devices": Setting(0, free=True),
    "train.accumulation_steps": Setting(0, free=True),
    "train.remat": Setting(False, free=True),
    "train.log_every": Setting(10, positive=True, free=True),
    "train.review_every": Setting(1, positive=True, free=True),
    "train.checkpoint_minutes": Setting(10.0, free=True),
    "train.checkpoint_every": Setting(0, free=True),
}


def check_setting(key: str, value: Any) -> None:
    SHARED[key].parse(key, value)


def check_together(config: ConfigDict) -> None:
    """Refuses shared settings that contradict each other."""
    optimizer, train = config.optimizer, config.train
    if (batch := train.batch_size) % (group := train.group_size):
        raise UserError(f"train.batch_size ({batch}) must be a multiple of train.group_size ({group}).")
    if config.data.cached_views and config.model.backbone_mode != "frozen":
        raise UserError("data.cached_views needs model.backbone_mode=frozen.")
    if config.model.second_look and (
        config.model.backbone_mode != "frozen" or config.model.inserted_blocks > 1
    ):
        raise UserError(
            "model.second_look reads fixed features, so it needs model.backbone_mode=frozen and at most one "
            "inserted block. Set it to false."
        )
    if config.data.teach and not config.model.second_look:
        raise UserError("--teach needs a fast recipe, with model.second_look. Use --config=folder.")
    if optimizer.restarts and (optimizer.schedule != "constant" or optimizer.warmup_epochs):
        raise UserError("optimizer.restarts would restart the schedule too. Set it to false.")
    if optimizer.warmup_epochs >= max(train.epochs, 1):
        raise UserError(f"optimizer.warmup_epochs must be less than train.epochs ({train.epochs}).")


def flatten(settings: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under its dotted key."""
    for name, value in settings.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value

"""What the `config.json` beside a checkpoint says, in timm's words or in transformers'."""

import dataclasses
from typing import Any, Self

from etils import epath

from pdisco_jax.runtime.files import read_json
from pdisco_jax.weights.formats import CONFIG_FILE

PREPROCESSOR_FILE = "preprocessor_config.json"

_SATELLITE = {
    "mean": (0.430, 0.411, 0.296),
    "std": (0.213, 0.156, 0.143),
}  # DINOv3's, which Meta's files omit


@dataclasses.dataclass(frozen=True)
class Settings:
    architecture: str = ""  # timm's name, or transformers' `model_type`
    heads: int = 0
    epsilon: float = 0.0
    activation: str = "gelu"
    pretraining: dict[str, Any] = dataclasses.field(default_factory=dict)  # some fields of `Pretraining`
    stored: dict[str, Any] = dataclasses.field(default_factory=dict)  # the whole file

    @classmethod
    def beside(cls, file: epath.Path, origin: str = "") -> Self:
        config, pixels = (_read(file.parent / name) for name in (CONFIG_FILE, PREPROCESSOR_FILE))
        timm, changes = config.get("pretrained_cfg", {}), config.get("model_args", {})
        given = {x: tuple(y) for x in ("mean", "std") if (y := timm.get(x) or pixels.get(f"image_{x}"))}
        licence = timm.get("license") or "apache-2.0" * (timm.get("tag") == "dino")
        about = {name: x for name, x in (("origin", origin), ("licence", licence)) if x}
        return cls(
            config.get("architecture") or config.get("model_type", ""),
            changes.get("num_heads") or config.get("num_attention_heads", 0),
            config.get("layer_norm_eps", 0.0),
            changes.get("act_layer") or config.get("hidden_act", "gelu"),
            (given or (_SATELLITE if "sat493m" in file.name else {})) | about,
            config,
        )


def _read(path: epath.Path) -> dict[str, Any]:
    return found if path.exists() and isinstance(found := read_json(path), dict) else {}

"""PDiscoNet (van der Klis et al., ICCV 2023): PDiscoFormer's ancestor."""

from jaxtyping import Array, Float

from pdisco_jax.methods.base import Method
from pdisco_jax.methods.head import Embeddings, Maps, Outputs
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.head import pool
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer

_BORDER = 2  # patches


class PDiscoNet(PDiscoFormer):
    """As PDiscoFormer's authors run it."""

    settings = {
        "model.modulation": "scale",
        "model.gumbel": False,
        "loss.classification": 2,
        "loss.concentration": 1000,
        **dict.fromkeys(("loss.background", "loss.entropy", "loss.total_variation"), 0),
        "optimizer.rates.classifier": 1e-3,
    }
    variants = dict.fromkeys(PDiscoFormer.variants) | Method.variants

    def orthogonal_embeddings(self, outputs: Outputs, tokens: Array) -> Embeddings:
        return pool(outputs.maps, tokens)  # before the modulation


class OriginalPDiscoNet(PDiscoNet):
    """As its own authors run it, on a ResNet."""

    smallest_grid = 2 * _BORDER + 3
    settings = {
        "data.image_size": 448,
        "data.normalise": False,
        "data.brightness": 0.1,
        "model.backbone": "timm/resnet101.tv2_in1k",
        "model.backbone_mode": "full",
        "model.backbone_output": "joined_at_corners",
        "optimizer.drop_every": 5,
        "optimizer.clip_norm": 0,
        "optimizer.rates.backbone": 1e-4,
        "optimizer.rates.prototypes": 1e-4,
        "train.batch_size": 16,
        "train.group_size": 16,
    }

    @property
    def max_shift(self) -> float:
        return 50

    def peaks(self, maps: Maps) -> Float[Array, "batch channels"]:
        """Each channel's peak away from the border, for the background too."""
        return losses.peaks(maps[:, _BORDER:-_BORDER, _BORDER:-_BORDER])

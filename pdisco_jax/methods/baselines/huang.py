"""Region grouping (Huang and Li, CVPR 2020). It has no background."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pdisco_jax.backbones.base import BATCH_STATS, Grid, Params, batch_norm
from pdisco_jax.methods.base import (
    Loss,
    Method,
    Microbatch,
    Scalar,
    Stage,
)
from pdisco_jax.methods.head import FULL, Embeddings, Head, Maps, Outputs, closeness, unit
from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.devices import BATCH_AXIS

_BLUR_SIDE, _BLUR_SIGMA = 5, 0.4
_PRIOR_BETA = 0.001


def _linear(outputs: int, name: str) -> nn.Dense:
    init = nn.initializers.variance_scaling(2, "fan_out", "normal")
    return nn.Dense(outputs, use_bias=False, precision=FULL, kernel_init=init, name=name)


def _positive_he_normal(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
    return jnp.maximum(jax.random.normal(key, shape) * (2 / shape[1]) ** 0.5, 1e-5)


class Bottleneck(nn.Module):
    """Acts on each region alone, and starts as its shortcut."""

    hidden: int

    @nn.compact
    def __call__(self, x: Embeddings) -> Embeddings:
        update = nn.relu(batch_norm(self, "first_norm")(_linear(self.hidden, "first")(x)))
        update = nn.relu(batch_norm(self, "second_norm")(_linear(self.hidden, "second")(update)))
        last_norm = batch_norm(self, "third_norm", scale_init=nn.initializers.zeros)
        update = last_norm(_linear(4 * self.hidden, "third")(update))
        if x.shape != update.shape:
            x = batch_norm(self, "shortcut_norm")(_linear(4 * self.hidden, "shortcut")(x))
        return nn.relu(x + update)


class RegionHead(Head):
    """With the paper's 1,024 features, the blocks' hidden widths are its 512 and 256."""

    has_background = False
    rate_groups = {"prototypes": "prototypes", "prototypes_spread": "prototypes"}

    @nn.compact
    def __call__(self, tokens: Grid) -> Outputs:
        width = tokens.shape[-1]
        centres = self.param("prototypes", _positive_he_normal, (self.num_parts, width))
        spreads = jax.nn.sigmoid(self.param("prototypes_spread", nn.initializers.zeros, (self.num_parts,)))
        scores = (closeness(tokens, centres) - jnp.sum(tokens**2, axis=-1, keepdims=True)) / spreads
        shares = jax.nn.softmax(scores)
        masses = jnp.maximum(shares.sum(axis=(1, 2)), 1e-5)[..., None]
        regions = unit(jnp.einsum("bhwk,bhwd->bkd", shares, tokens, precision=FULL) / masses - centres)

        described = attending = regions
        for index in range(4):
            described = Bottleneck(width // 2, name=f"description_{index}")(described)
        for index in range(2):
            attending = Bottleneck(width // 4, name=f"attention_{index}")(attending)
        weights = nn.relu(batch_norm(self, "attention_norm")(_linear(1, "attention")(attending)))
        described *= jax.nn.softmax(weights, axis=1)

        norm = batch_norm(self, "norm")
        classify = nn.Dense(self.num_classes, precision=FULL, name="classifier")
        if self.is_mutable_collection(BATCH_STATS):  # The norm learns from whole images.
            part_logits = classify(norm(described.sum(axis=1, keepdims=True))).repeat(self.num_parts, axis=1)
        else:  # It is then affine, so the logits split exactly.
            part_logits = classify(norm(self.num_parts * described))
        maps = jnp.pad(jax.nn.softmax(self.enlarged(scores)), ((0, 0),) * 3 + ((0, 1),))
        return Outputs(maps, regions, part_logits, part_logits.mean(axis=1))


def occurrences(maps: Maps) -> Float[Array, "batch parts"]:
    """The peak of each blurred map."""
    side = maps.shape[1]
    taps = np.exp(-0.5 * ((np.arange(_BLUR_SIDE) - _BLUR_SIDE // 2) / _BLUR_SIGMA) ** 2)
    shifts = [np.eye(side - _BLUR_SIDE + 1, side, offset) for offset in range(_BLUR_SIDE)]
    return resampling.resize(maps, np.average(shifts, axis=0, weights=taps)).max(axis=(1, 2))


def shaping(occurrences: Float[Array, "batch parts"]) -> Scalar:
    """Over the batch, each part's occurrences follow a Beta prior."""
    quantiles = (np.arange(len(occurrences)) + 0.5) / len(occurrences)
    prior = 1 - (1 - quantiles[:, None]) ** (1 / _PRIOR_BETA)
    return jnp.abs(jnp.log(jnp.sort(occurrences, axis=0) + 1e-5) - np.log(prior + 1e-5)).mean()


class RegionGrouping(Method):
    head_type = RegionHead
    spans_batch = True
    smallest_grid = _BLUR_SIDE
    settings = {
        "data.image_size": 448,
        "data.augmentation": "crop",
        "data.brightness": 0.1,
        "model.backbone": "timm/resnet101.tv_in1k",
        "model.backbone_mode": "full",
        "model.backbone_output": "stage3",
        "model.num_parts": 5,
        "loss.shaping": 0.5,
        "optimizer.name": "sgd",
        "optimizer.schedule": "cosine",
        "optimizer.l2": 5e-4,
        "optimizer.clip_norm": 0,
        "optimizer.rates.backbone": 5e-4,
        "optimizer.rates.prototypes": 1e-2,
        "train.epochs": 150,
        "train.batch_size": 16,
        "train.group_size": 1,
    }

    def loss(self, params: Params, batch: Microbatch, stage: Stage) -> Loss:
        loss = super().loss(params, batch, stage)
        everywhere = jax.lax.all_gather(occurrences(loss.outputs.maps[..., :-1]), BATCH_AXIS, tiled=True)
        return loss._replace(terms={"shaping": shaping(everywhere)})

"""How PDiscoFormer trains: its settings, its random draws and its loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pdisco_jax.backbones.base import Features, Params
from pdisco_jax.config import Setting
from pdisco_jax.methods.base import Loss, Method, Microbatch, Sampler, Stage
from pdisco_jax.methods.head import Embeddings, Maps, Outputs
from pdisco_jax.methods.network import Inputs
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.clustered_init import as_prototypes, clustered_prototypes
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.methods.pdiscoformer.warp import SHIFT, Warp, draw_warp, warp_back, warp_image
from pdisco_jax.runtime.devices import BATCH_AXIS
from pdisco_jax.runtime.rng import gumbel

_WARPED = "warped_"
_UNIT_WEIGHTS = ("orthogonality", "equivariance", "presence", "entropy", "total_variation")


class Draws(NamedTuple):
    noise: Float[Array, "*batch grid grid channels"]
    warped_noise: Float[Array, "*batch grid grid channels"]
    part_kept: Bool[Array, "*batch parts"]
    warp: Warp  # the same for every image of a group


class PDiscoFormer(Method):
    head_type = PartHead
    needs_labels = False
    smallest_grid = 4  # the background loss needs more than the centre of a 3 x 3 filter
    settings = {
        "model.start": Setting("random", ("random", "clustered")),
        "model.modulation": Setting("layer_norm", ("layer_norm", "scale", "none")),
        "model.part_dropout": Setting(0.3, below=1),
        "model.gumbel": True,
        "model.hard_maps": False,
        "model.temperature": Setting(1.0, positive=True),
        **{f"loss.{name}": 1.0 for name in _UNIT_WEIGHTS},
        "loss.background": 2.0,
        "loss.concentration": 0.0,
        "optimizer.rates.prototypes": 1e-3,
        "optimizer.rates.modulation": 1e-2,
    }
    variants = {
        # Parts from clustering a frozen backbone's features, computed once. See docs/fast-recipe.md.
        "fast": {
            **Method.variants["fast"],
            "model.start": "clustered",
            "model.enlargement": 4,
            "loss.equivariance": 0.0,
            "optimizer.rates.prototypes": 0.0,
            "optimizer.rates.modulation": 0.03,
            "optimizer.rates.classifier": 0.03,
            "optimizer.schedule": "cosine",
            "train.batch_size": 32,
            "train.group_size": 8,
            "train.accumulation_steps": 1,
            "train.review_every": 14,
        },
        # The paper's Table 2.
        **{f"no_{name}": {f"loss.{name}": 0.0} for name in ("background", *_UNIT_WEIGHTS)},
        "no_layer_norm": {"model.modulation": "none"},
        "no_part_dropout": {"model.part_dropout": 0.0},
        "no_gumbel": {"model.gumbel": False},
    }

    def init(self, key: PRNGKeyArray, sample: Sampler = None) -> Params:
        params, model = super().init(key), self.config.model
        if sample and model.start == "clustered":
            params["head/prototypes"] = clustered_prototypes(sample(), model.num_parts, self.config.seed)
        return params

    def taught_head(self, linear: Float[np.ndarray, "channels width+1"]) -> Params:
        scaled = linear.astype(float) * self.config.model.temperature
        return {"head/prototypes": as_prototypes(scaled[:, :-1], scaled[:, -1])}

    def stages(self) -> list[Stage]:
        return super().stages() if self.task.class_names or self._maps_learn else []

    def draw(self, key: PRNGKeyArray, index: Int[Array, ""]) -> Draws:
        """All that is random for the image at `index` of the global batch."""
        model, spec = self.config.model, self.network.backbone.spec
        images_key, groups_key = jax.random.split(key)
        noise_key, dropout_key = jax.random.split(jax.random.fold_in(images_key, index))
        noise, warped_noise = gumbel(noise_key, (2, spec.grid, spec.grid, model.num_parts + 1))
        part_kept = jax.random.bernoulli(dropout_key, 1 - model.part_dropout, (model.num_parts,))
        group = index // self.config.train.group_size
        warp = draw_warp(jax.random.fold_in(groups_key, group), self.max_shift)
        return Draws(noise, warped_noise, part_kept, warp)

    def loss(self, params: Params, batch: Microbatch, stage: Stage) -> Loss:
        config, network, inputs, count = self.config, self.network, batch.inputs, len(batch.indices)
        draws = jax.vmap(self.draw, in_axes=(None, 0))(batch.key, batch.indices)
        if self._has_two_views:
            inputs, warp = _both_views(inputs, draws.warp)
        (tokens, *_), buffers = self.apply_backbone(params, inputs)  # Cached tokens pass straight through.
        dropout = draws.part_kept / (1 - config.model.part_dropout)
        # The classifier learns nothing from parts that `pdisco edit` dropped.
        if dropped := self.task.dropped_parts:
            dropout *= np.isin(np.arange(config.model.num_parts), dropped, invert=True)
        outputs = network.apply_head(params, tokens[:count], draws.noise, dropout)
        maps = outputs.maps

        # A group may span devices, so each device takes the presence of all the groups.
        peaks = jax.lax.all_gather(self.peaks(maps), BATCH_AXIS, tiled=True)
        terms = {
            "orthogonality": losses.orthogonality(self.orthogonal_embeddings(outputs, tokens[:count])),
            "presence": losses.presence(peaks, config.train.group_size),
            "background": losses.background(maps),
            "entropy": losses.entropy(maps),
            "total_variation": losses.total_variation(maps),
            "concentration": losses.concentration(maps),
        }
        if self._has_two_views:
            warped_maps = network.apply_head(params, tokens[count:], draws.warped_noise).maps
            warped_back = jax.vmap(warp_back, in_axes=(0, 0, None))(warped_maps, warp, network.view.size)
            terms["equivariance"] = losses.equivariance(maps, warped_back)
        return Loss(outputs, terms, buffers)

    def extra_features(self, params: Params, images: Array, keys: PRNGKeyArray) -> Features:
        if not self._has_two_views:
            return {}
        warp = jax.vmap(lambda key: draw_warp(key, self.max_shift))(keys)
        warp = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 5, 10), warp)  # as the cache will hold it
        warped = self.network.features(params, jax.vmap(warp_image)(images, warp))
        return {_WARPED + name: x for name, x in warped.items()} | warp._asdict()

    @property
    def _maps_learn(self) -> bool:
        model, rates = self.config.model, self.config.optimizer.rates
        return bool(rates.prototypes or model.inserted_blocks or model.backbone_mode != "frozen")

    @property
    def _has_two_views(self) -> bool:
        return self.config.loss.equivariance > 0 and self._maps_learn

    # PDiscoNet differs in these three.

    @property
    def max_shift(self) -> float:
        return SHIFT * self.network.view.size

    def peaks(self, maps: Maps) -> Float[Array, "batch channels"]:
        return losses.peaks(maps[..., :-1])

    def orthogonal_embeddings(self, outputs: Outputs, tokens: Array) -> Embeddings:
        return outputs.embeddings


def _both_views(inputs: Inputs, warp: Warp) -> tuple[Inputs, Warp]:
    """The images followed by their warped twins. Cached features bring their own twins and warps."""
    if not isinstance(inputs, dict):
        return jnp.concatenate([inputs, jax.vmap(warp_image)(inputs, warp)]), warp
    names = [name for name in inputs if _WARPED + name in inputs]
    twins = {name: jnp.concatenate([inputs[name], inputs[_WARPED + name]]) for name in names}
    return twins, Warp(*(inputs[name] for name in Warp._fields))

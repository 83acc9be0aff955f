"""How PDiscoFormer trains: its random draws, its total loss and its parameter groups."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pdisco_jax.backbones.grids import Features
from pdisco_jax.devices import BATCH_AXIS
from pdisco_jax.methods.base import Loss, Method, Stage
from pdisco_jax.methods.head import Embeddings, Maps, Outputs
from pdisco_jax.methods.network import Inputs, Params
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.methods.pdiscoformer.start import clustered_prototypes
from pdisco_jax.methods.pdiscoformer.warp import SHIFT, Warp, draw_warp, warp_back, warp_image
from pdisco_jax.methods.sample import Sample

_WARPED = "warped_"


class Draws(NamedTuple):
    noise: Float[Array, "*batch grid grid channels"]
    warped_noise: Float[Array, "*batch grid grid channels"]
    part_kept: Bool[Array, "*batch parts"]
    warp: Warp  # the same for every image of a group


class PDiscoFormer(Method):
    head_type = PartHead
    draws_extras = True

    def head_settings(self) -> dict[str, Any]:
        return {
            name: self.config.model[name] for name in ("modulation", "gumbel", "hard_maps", "temperature")
        }

    def head_group(self, name: str) -> str:
        return name.partition("_")[0]

    def clustered_start(self, sample: Sample) -> Params:
        return {
            "head/prototypes": clustered_prototypes(sample, self.config.model.num_parts, self.config.seed)
        }

    def draw(self, key: PRNGKeyArray, index: Int[Array, ""]) -> Draws:
        model, spec = self.config.model, self.network.backbone.spec
        images_key, groups_key = jax.random.split(key)
        noise_key, dropout_key = jax.random.split(jax.random.fold_in(images_key, index))
        noise, warped_noise = jax.random.gumbel(noise_key, (2, spec.grid, spec.grid, model.num_parts + 1))
        part_kept = jax.random.bernoulli(dropout_key, 1 - model.part_dropout, (model.num_parts,))
        warp = draw_warp(jax.random.fold_in(groups_key, index // self.config.train.group_size), self.reach)
        return Draws(noise, warped_noise, part_kept, warp)

    def loss(self, params: Params, inputs: Inputs, labels: Array, draws: Draws, stage: Stage) -> Loss:
        config, network, batch = self.config, self.network.with_enlargement(1), len(labels)
        if self._has_two_views:
            inputs, warp = _both_views(inputs, draws.warp)
        (tokens, *_), statistics = self.backbone_pass(params, inputs)
        dropout = draws.part_kept / (1 - config.model.part_dropout)
        outputs = network.read_out(params, tokens[:batch], draws.noise, dropout)
        maps = outputs.maps

        # A group may span devices, so each device takes the presence of all the groups.
        peaks = jax.lax.all_gather(self.peaks(maps), BATCH_AXIS, tiled=True)
        terms = {
            "orthogonality": losses.orthogonality(self.kept_apart(outputs, tokens[:batch])),
            "presence": losses.presence(peaks, config.train.group_size),
            "background": losses.background(maps),
            "entropy": losses.entropy(maps),
            "total_variation": losses.total_variation(maps),
            "concentration": losses.concentration(maps),
        }
        if self._has_two_views:
            warped_maps = network.read_out(params, tokens[batch:], draws.warped_noise).maps
            warped_back = jax.vmap(warp_back, in_axes=(0, 0, None))(warped_maps, warp, network.view.size)
            terms["equivariance"] = losses.equivariance(maps, warped_back)
        return self.weigh(terms, outputs, labels, statistics)

    @property
    def extras(self) -> str:
        return f"a view warped by up to {self.reach} pixels" if self._has_two_views else ""

    def encode(self, params: Params, images: Array, keys: PRNGKeyArray) -> Features:
        if not self._has_two_views:
            return super().encode(params, images, keys)
        warp = jax.vmap(lambda key: draw_warp(key, self.reach))(keys)
        warp = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 5, 10), warp)  # as the cache will hold it
        both = self.network.features(params, jnp.concatenate([images, jax.vmap(warp_image)(images, warp)]))
        plain, warped = ({name: jnp.split(x, 2)[half] for name, x in both.items()} for half in (0, 1))
        return plain | {_WARPED + name: x for name, x in warped.items()} | warp._asdict()

    @property
    def _has_two_views(self) -> bool:
        return self.config.loss.equivariance > 0

    # PDiscoNet differs in these three.

    @property
    def reach(self) -> float:
        return SHIFT * self.network.view.size

    def peaks(self, maps: Maps) -> Float[Array, "batch channels"]:
        return losses.peaks(maps[..., :-1])

    def kept_apart(self, outputs: Outputs, tokens: Array) -> Embeddings:
        return outputs.embeddings


def _both_views(inputs: Inputs, warp: Warp) -> tuple[Inputs, Warp]:
    """The images followed by their warped twins. Cached features bring their own twins and warps."""
    if not isinstance(inputs, dict):
        return jnp.concatenate([inputs, jax.vmap(warp_image)(inputs, warp)]), warp
    twins = {
        name: jnp.concatenate([x, inputs[_WARPED + name]])
        for name, x in inputs.items()
        if _WARPED + name in inputs
    }
    return twins, Warp(*(inputs[name] for name in Warp._fields))

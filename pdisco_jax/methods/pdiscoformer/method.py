"""How PDiscoFormer trains: its random draws, its total loss and its parameter groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pdisco_jax.backbones import vit
from pdisco_jax.devices import BATCH_AXIS
from pdisco_jax.methods.base import Encoded, Inputs, Maps, Method, Params
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.methods.pdiscoformer.start import clustered_prototypes
from pdisco_jax.methods.pdiscoformer.warp import Warp, draw_warp, warp_back, warp_image
from pdisco_jax.methods.sample import Sample


class Draws(NamedTuple):
    noise: Float[Array, "*batch grid grid channels"]
    warped_noise: Float[Array, "*batch grid grid channels"]
    part_kept: Bool[Array, "*batch parts"]
    warp: Warp  # the same for every image of a group


class PDiscoFormer(Method):
    head_type = PartHead

    def make_head(self, num_classes: int) -> PartHead:
        model = self.config.model
        settings = ("num_parts", "modulation", "gumbel", "hard_maps", "temperature", "enlargement")
        return PartHead(num_classes=num_classes, **{name: model[name] for name in settings})

    @property
    def needs_pixels(self) -> bool:
        return self.config.loss.equivariance > 0  # for the warped view

    def clustered_start(self, sample: Sample) -> Params:
        return {
            "head/prototypes": clustered_prototypes(sample, self.config.model.num_parts, self.config.seed)
        }

    def parameter_group(self, name: str) -> str | None:
        scope, _, inner = name.partition("/")
        if scope == "backbone":
            return "backbone" if vit.is_trained(inner, self.config.model.backbone_mode) else None
        return "prototypes" if inner == "prototypes" else "classifier"

    def draw(self, key: PRNGKeyArray, index: Int[Array, ""]) -> Draws:
        model, spec = self.config.model, self.network.backbone.spec
        images_key, groups_key = jax.random.split(key)
        noise_key, dropout_key = jax.random.split(jax.random.fold_in(images_key, index))
        noise, warped_noise = jax.random.gumbel(noise_key, (2, spec.grid, spec.grid, model.num_parts + 1))
        part_kept = jax.random.bernoulli(dropout_key, 1 - model.part_dropout, (model.num_parts,))
        warp = draw_warp(
            jax.random.fold_in(groups_key, index // self.config.train.group_size), spec.image_size
        )
        return Draws(noise, warped_noise, part_kept, warp)

    def loss(
        self, params: Params, inputs: Inputs, labels: Array, draws: Draws
    ) -> tuple[Array, dict[str, Array]]:
        config, network = self.config, self.network.with_enlargement(1)
        batch, image_size = len(labels), network.backbone.spec.image_size

        if self.needs_pixels:
            assert not isinstance(inputs, Encoded)
            inputs = jnp.concatenate([inputs, jax.vmap(warp_image)(inputs, draws.warp)])
        tokens = network.tokens(params, inputs)
        dropout = draws.part_kept / (1 - config.model.part_dropout)
        maps, embeddings, _, logits = network.read_out(params, tokens[:batch], draws.noise, dropout)

        # A group may span devices, so each device takes the presence of all the groups.
        peaks = jax.lax.all_gather(losses.peaks(maps), BATCH_AXIS, tiled=True)
        terms = {
            "classification": losses.classification(logits, labels, config.train.label_smoothing),
            "orthogonality": losses.orthogonality(embeddings),
            "presence": losses.presence(peaks, config.train.group_size),
            "background": losses.background(maps),
            "entropy": losses.entropy(maps),
            "total_variation": losses.total_variation(maps),
            "concentration": losses.concentration(maps),
        }
        if self.needs_pixels:
            warped_maps = network.read_out(params, tokens[batch:], draws.warped_noise).maps
            warped_back = jax.vmap(warp_back, in_axes=(0, 0, None))(warped_maps, draws.warp, image_size)
            terms["equivariance"] = losses.equivariance(maps, warped_back)

        total = jnp.asarray(
            sum(config.loss[name] * term for name, term in terms.items() if config.loss[name])
        )
        logged = {f"loss/{name}": term for name, term in terms.items()}
        accuracy = 100 * jnp.mean(logits.argmax(-1) == labels)
        return total, logged | {"train/top1": accuracy, "part_usage": _share_of_cells(maps)}


def _share_of_cells(maps: Maps) -> Float[Array, " channels"]:
    return jax.nn.one_hot(maps.argmax(-1), maps.shape[-1]).mean(axis=(0, 1, 2))

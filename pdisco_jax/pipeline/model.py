"""A model as one immutable value, and its forward pass from a crop to part maps and logits."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from pdisco_jax.backbones.base import Grids, Params, within
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.data.annotations.part_names import default_name
from pdisco_jax.data.dataset import Fingerprints
from pdisco_jax.data.images.intensity import Intensity
from pdisco_jax.data.views import Normalisation
from pdisco_jax.masks import crf
from pdisco_jax.masks.localizer import Localizer
from pdisco_jax.masks.refiner import CrfRefiner
from pdisco_jax.methods.head import FULL, Maps, Outputs, Summary, unit
from pdisco_jax.methods.network import Inputs, Network
from pdisco_jax.pipeline.calibration import Calibration
from pdisco_jax.pipeline.exemplars import Exemplars
from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.errors import UserError


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a user has made of the head's parts, by `pdisco edit` or by teaching.

    Attributes:
      names: one for each part, or "" for a part that has none. It is empty if no part has a name.
      merged: for each of the head's parts, the part that it belongs to, from 1, or 0 if it was dropped.
        It is empty if the parts are the head's own.
    """

    names: tuple[str, ...] = ()
    merged: tuple[int, ...] = ()


class PartModel(struct.PyTreeNode):
    """Everything that a model folder holds. To JAX it is a tree whose leaves are the weights.

    Attributes:
      network: the backbone and the head.
      params: theirs.
      localizer: finds the object that the network then sees. Without one it sees its own framing.
      refiner: gives the head's maps the object's true outline.
      parts: their names and merges.
      calibration: the temperature, and the thresholds of the flags.
      intensity: the scale of its deep training images, by which it shows others too.
      method: the name of the method that trained it.
      class_names: None for the authors' checkpoints, which hold no names, and for a model with no labels.
      trained_on: by which it knows its training photos again.
      exemplars: pictures of its prototypes, if it has those and its run is at hand.
    """

    network: Network = struct.field(pytree_node=False)
    params: Params = struct.field(repr=False)
    localizer: Localizer | None = None
    refiner: CrfRefiner | None = None
    parts: Parts = struct.field(pytree_node=False, default_factory=Parts)
    calibration: Calibration = struct.field(pytree_node=False, default_factory=Calibration)
    intensity: Intensity = struct.field(pytree_node=False, default=None)
    method: str = struct.field(pytree_node=False, default="")
    class_names: tuple[str, ...] | None = struct.field(pytree_node=False, default=None)
    trained_on: Fingerprints = struct.field(pytree_node=False, default=frozenset(), repr=False)
    exemplars: Exemplars | None = struct.field(pytree_node=False, default=None, repr=False)

    @property
    def num_parts(self) -> int:
        return max(self.parts.merged, default=self.network.head.num_parts)

    @property
    def part_names(self) -> tuple[str, ...]:
        names = self.parts.names or ("",) * self.num_parts
        return tuple(name or default_name(number) for number, name in enumerate(names, start=1))

    @property
    def map_side(self) -> int:
        """How many values its maps have along a side."""
        per_patch = crf.CRF.pixels_per_patch if self.refiner else self.network.head.enlargement
        return per_patch * self.network.spec.grid

    def names_for(self, class_names: Sequence[str]) -> tuple[str, ...]:
        """A data set's class names as this model's, which their count must allow. With none, numbers."""
        count = self.network.head.num_classes
        if class_names and len(class_names) != count:
            raise UserError(
                f"The model has {count} classes and the data has {len(class_names)}. "
                "For a subset, first store the names of the whole data set with `pdisco convert --data`."
            )
        return tuple(class_names or map(str, range(count)))

    def with_compute(self, compute: Compute) -> Self:
        return self.replace(network=self.network.with_compute(compute))

    def for_programs(self) -> "PartModel":
        """Only what a forward pass reads, so that models which differ otherwise share compiled code."""
        params = self.network.cast_for_matmuls(within("backbone", self.params) | within("head", self.params))
        return PartModel(self.network, params, self.localizer, self.refiner, Parts(merged=self.parts.merged))

    def segment(
        self, crops: Inputs, noise: Maps | None = None, labels: Int[Array, " batch"] | None = None
    ) -> Outputs:
        """The outputs for a batch of crops, as users get them.

        Args:
          crops: normalised pixels, or cached features.
          noise: Gumbel's, for the heads that take it.
          labels: if each class has its own parts, these classes' outputs are added as `of_true_class`.
        """
        grids = self.network.grids(self.params, crops)
        draws = () if noise is None else (noise,)
        outputs = self.postprocess(crops, grids, self.network.apply_head(self.params, grids.tokens, *draws))
        if labels is not None and self.network.head.parts_per_class:
            return outputs._replace(of_true_class=self.network.apply_head(self.params, grids.tokens, labels))
        return outputs

    def postprocess(self, crops: Inputs, grids: Grids, outputs: Outputs) -> Outputs:
        """Refines the head's maps, merges its parts, and adds the summary."""
        maps, part_logits, logits = outputs.maps, outputs.part_logits, outputs.logits
        # The summary reads coarse maps, which cost no CRF. The maps that are returned then get one.
        summary = _summarise(self.patch_maps(maps, grids.frozen), grids.frozen)
        if refiner := self.refiner:
            normalisation, grid = self.network.normalisation, self.network.spec.grid
            colours = crops["colours"] if isinstance(crops, dict) else crf_colours(crops, normalisation, grid)
            inputs = {"maps": maps, "scores": refiner.scores(maps, grids.frozen), "colours": colours}
            maps = self.network.chunked(lambda chunk: refiner.refine(**chunk), inputs, together=1)
        if self.parts.merged and logits is not None:
            with_background = jnp.pad(outputs.contributions, ((0, 0), (0, 1), (0, 0)))
            contributions = self._merge(with_background.mT).mT[:, :-1]
            part_logits, logits = self.num_parts * contributions, contributions.sum(axis=1)
        return outputs._replace(
            maps=self._merge(maps), part_logits=part_logits, logits=logits, summary=summary
        )

    def patch_maps(self, head_maps: Maps, tokens: Float[Array, "batch grid grid width"]) -> Maps:
        """Each patch's share of each merged part and of the background, before any CRF."""
        if self.refiner:
            return self._merge(self.refiner.refine(head_maps, self.refiner.scores(head_maps, tokens)))
        return self._merge(resampling.by_patch(head_maps, self.network.spec.grid))

    def _merge(self, values: Float[Array, "*batch head_channels"]) -> Float[Array, "*batch channels"]:
        """Sums the head's channels into the merged parts'. A dropped part joins the background."""
        if not self.parts.merged:
            return values
        # 0 becomes -1, the background's channel.
        merging = np.eye(self.num_parts + 1, dtype=np.float32)[np.array([*self.parts.merged, 0]) - 1]
        return jnp.matmul(values, merging, precision=FULL)


def crf_colours(
    images: Float[Array, "batch size size 3"], normalisation: Normalisation, grid: int
) -> crf.Colours:
    """Normalised images as the colours that a refiner's CRF reads."""
    mean, std = (255 * np.array(x, np.float32) for x in (normalisation.mean, normalisation.std))
    return resampling.enlarge(images, crf.CRF.pixels_per_patch * grid) * std + mean


def _summarise(patch_maps: Maps, tokens: Float[Array, "batch grid grid width"]) -> Summary:
    inside = 1 - patch_maps[..., -1:]
    weights = jnp.concatenate([patch_maps[..., :-1], inside + 1e-4], axis=-1)  # each part, then the object
    means = unit(jnp.einsum("bhwk,bhwd->bkd", weights, tokens, precision=FULL))
    undecided = jnp.sum(4 * inside * (1 - inside), axis=(1, 2, 3))
    return Summary(means[:, :-1], means[:, -1], undecided / (inside.sum(axis=(1, 2, 3)) + 1e-3))

"""ProtoPNet (Chen et al., NeurIPS 2019), and what its two descendants keep of it."""

from collections.abc import Iterable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Grid, Grids, Params
from pdisco_jax.methods.base import (
    Loss,
    Microbatch,
    Reasons,
    Scalar,
    Stage,
    because,
)
from pdisco_jax.methods.head import FULL, Outputs, closeness
from pdisco_jax.methods.per_class import Peaks, PerClassHead, PerClassMethod, Similarities, nearest_patches
from pdisco_jax.runtime.errors import UserError


class ProtoPNetHead(PerClassHead):
    adapter_widths: ClassVar[tuple[int, ...]] = (128, 128)
    rate_groups = {"adapter_0": "adapter", "adapter_1": "adapter", "prototypes": "prototypes"}

    def setup(self) -> None:
        init = nn.initializers.variance_scaling(2, "fan_out", "normal")
        self.adapter = [nn.Dense(width, precision=FULL, kernel_init=init) for width in self.adapter_widths]
        shape = (self.num_classes, self.num_parts, self.adapter_widths[-1])
        self.prototypes = self.param("prototypes", nn.initializers.uniform(1), shape)

    @nn.compact
    def __call__(self, tokens: Grid, shown: Int[Array, " batch"] | None = None) -> Outputs:
        patches = self.patches(tokens)
        activations = self.activations(patches)
        return self.outputs(patches, activations, self.scores(activations.max(axis=(1, 2))), shown)

    def patches(self, tokens: Grid) -> Grid:
        for layer in self.adapter[:-1]:
            tokens = nn.relu(layer(tokens))
        return nn.sigmoid(self.adapter[-1](tokens))

    def distances(self, patches: Grid) -> Similarities:
        prototypes = jax.lax.collapse(self.prototypes, 0, 2)
        flat = jnp.sum(patches**2, axis=-1, keepdims=True) - closeness(patches, prototypes)
        return nn.relu(flat).reshape(*patches.shape[:-1], self.num_classes, self.num_parts)

    def activations(self, patches: Grid) -> Similarities:
        distances = self.distances(patches)
        return jnp.log((distances + 1) / (distances + 1e-4))

    def scores(self, peaks: Peaks) -> Peaks:
        def init(_: Array) -> Array:
            return jnp.tile(1.5 * jnp.eye(self.num_classes) - 0.5, (self.num_parts, 1, 1))

        # The 0.5 raises all logits alike, so a score shows a class's own prototype and not all the others.
        return jnp.einsum("bjk,kjc->bck", peaks, self.param("classifier", init) + 0.5, precision=FULL)


def cluster_and_separation(distances: Similarities, labels: Any) -> dict[str, Scalar]:
    """An image has a patch near one of its class's prototypes, and none near the others'."""
    nearest = distances.min(axis=(1, 2, 4))
    is_own = jax.nn.one_hot(labels, nearest.shape[-1], dtype=bool)
    own, other = (jnp.where(mask, nearest, jnp.inf).min(axis=-1).mean() for mask in (is_own, ~is_own))
    return {"cluster": own, "separation": -other}


def sparsity(classifier: Float[Array, "parts classes classes"]) -> Scalar:
    """A class does not lean on the others' prototypes."""
    return jnp.abs(classifier * (1 - jnp.eye(classifier.shape[-1]))).sum()


def projected(params: Params, images: Iterable[tuple[int, Outputs]]) -> Params:
    """Each prototype replaced by its nearest patch among its own class's images."""
    prototypes = np.array(params["head/prototypes"])
    for key, match in nearest_patches(images).items():
        prototypes[key] = match.embedding
    return {"head/prototypes": prototypes}


class ProtoPNet(PerClassMethod):
    head_type: ClassVar[type[ProtoPNetHead]] = ProtoPNetHead
    adapting: ClassVar[tuple[str, ...]] = ("adapter", "prototypes")  # the groups that learn from the start
    variants = {"fast": {"data.augment": False}}  # a second look allows only one inserted block
    l2_groups = ("adapter", "backbone")
    settings = {
        "model.inserted_blocks": 3,
        "loss.cluster": 0.8,
        "loss.separation": 0.08,
        "loss.sparsity": 1e-4,
        "optimizer.drop_every": 5,
        "optimizer.drop_to": 0.1,
        "optimizer.l2": 1e-3,
        "optimizer.reference_batch": 80,
        "optimizer.rates.adapter": 3e-3,
        "optimizer.rates.prototypes": 3e-3,
        "optimizer.rates.classifier": 1e-4,
        "train.first_epochs": 5,
        "train.epochs": 6,
        "train.project_after": 6,
        "train.epochs_after_projection": 20,
        "train.batch_size": 80,
        "train.accumulation_steps": 1,
    }

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        if (before := config.train.project_after) > (epochs := config.train.epochs):
            raise UserError(f"train.project_after ({before}) must be at most train.epochs ({epochs}).")

    @classmethod
    def unused_settings(cls, config: ConfigDict) -> Reasons:
        yield from super().unused_settings(config)
        if not config.train.project_after:
            yield from because("train.project_after is 0", "train.epochs_after_projection")

    def stages(self) -> list[Stage]:
        train, joint = self.config.train, (*self.adapting, "backbone")
        before = train.project_after
        return [
            Stage("warm-up", train.first_epochs, self.adapting, schedule_from=None),
            # The authors step the schedule before each epoch, so it starts from its second.
            Stage("joint", before, joint, schedule_from=1, finish=projected),
            Stage("last layer", before and train.epochs_after_projection, ("classifier",), None),
            Stage("joint", train.epochs - before, joint, schedule_from=1 + before),
        ]

    def loss(self, params: Params, batch: Microbatch, stage: Stage) -> Loss:
        network, (grids, buffers) = self.network, self.apply_backbone(params, batch.inputs)
        outputs = network.apply_head(params, grids.tokens, batch.labels)
        patches = network.apply_head(params, grids.tokens, method="patches")
        terms = cluster_and_separation(network.apply_head(params, patches, method="distances"), batch.labels)
        return Loss(outputs, terms | self.other_terms(params, grids, outputs, stage), buffers)

    def other_terms(self, params: Params, grids: Grids, outputs: Outputs, stage: Stage) -> dict[str, Scalar]:
        return {"sparsity": sparsity(params["head/classifier"])}

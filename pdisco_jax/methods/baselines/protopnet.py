"""ProtoPNet (Chen et al., NeurIPS 2019), and what its two descendants keep of it."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pdisco_jax.backbones.grids import Grid, Grids
from pdisco_jax.errors import UserError
from pdisco_jax.methods.base import Loss, Method, Scalar, Stage
from pdisco_jax.methods.head import FULL, Outputs, closeness
from pdisco_jax.methods.network import Inputs, Params
from pdisco_jax.methods.per_class import Peaks, PerClassHead, Similarities


class ProtoPNetHead(PerClassHead):
    adapter_widths: ClassVar[tuple[int, ...]] = (128, 128)

    def setup(self) -> None:
        start = nn.initializers.variance_scaling(2, "fan_out", "normal")
        self.adapter = [nn.Dense(width, precision=FULL, kernel_init=start) for width in self.adapter_widths]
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
        flat = jnp.sum(patches**2, axis=-1, keepdims=True) - closeness(
            patches, jax.lax.collapse(self.prototypes, 0, 2)
        )
        return nn.relu(flat).reshape(*patches.shape[:-1], self.num_classes, self.num_parts)

    def activations(self, patches: Grid) -> Similarities:
        distances = self.distances(patches)
        return jnp.log((distances + 1) / (distances + 1e-4))

    def scores(self, peaks: Peaks) -> Peaks:
        def start(_: Array) -> Array:
            return jnp.tile(1.5 * jnp.eye(self.num_classes) - 0.5, (self.num_parts, 1, 1))

        # The 0.5 raises all logits alike, so a score shows a class's own prototype and not all the others.
        return jnp.einsum("bjk,kjc->bck", peaks, self.param("classifier", start) + 0.5, precision=FULL)


def cluster_and_separation(distances: Similarities, labels: Array) -> dict[str, Scalar]:
    """An image has a patch near one of its class's prototypes, and none near the others'."""
    nearest = distances.min(axis=(1, 2, 4))
    is_own = jax.nn.one_hot(labels, nearest.shape[-1], dtype=bool)
    own, other = (jnp.where(mask, nearest, jnp.inf).min(axis=-1).mean() for mask in (is_own, ~is_own))
    return {"cluster": own, "separation": -other}


def sparsity(classifier: Float[Array, "parts classes classes"]) -> Scalar:
    """A class does not lean on the others' prototypes."""
    return jnp.abs(classifier * (1 - jnp.eye(classifier.shape[-1]))).sum()


class ProtoPNet(Method):
    head_type: ClassVar[type[ProtoPNetHead]] = ProtoPNetHead
    adapting: ClassVar[tuple[str, ...]] = ("adapter", "prototypes")  # the groups that learn from the start

    def head_group(self, name: str) -> str:
        return name.partition("_")[0]

    def has_l2(self, name: str) -> bool:
        return self.parameter_group(name) in ("adapter", "backbone")

    def stages(self) -> list[Stage]:
        train, joint = self.config.train, (*self.adapting, "backbone")
        if (before := train.project_after) > train.epochs:
            raise UserError(f"train.project_after ({before}) must be at most train.epochs ({train.epochs}).")
        return [
            Stage("warm-up", train.first_epochs, self.adapting, schedule_from=None),
            # The authors step the schedule before each epoch, so it starts from its second.
            Stage("joint", before, joint, schedule_from=1, projects=True),
            Stage(
                "last layer", before and train.epochs_after_projection, ("classifier",), schedule_from=None
            ),
            Stage("joint", train.epochs - before, joint, schedule_from=1 + before),
        ]

    def loss(self, params: Params, inputs: Inputs, labels: Array, draws: None, stage: Stage) -> Loss:
        grids, statistics = self.backbone_pass(params, inputs)
        network = self.network.with_enlargement(1)
        outputs = network.read_out(params, grids.tokens, labels)
        distances = network.read_out(
            params, network.read_out(params, grids.tokens, method="patches"), method="distances"
        )
        terms = cluster_and_separation(distances, labels) | self.other_terms(params, grids, outputs, stage)
        return self.weigh(terms, outputs, labels, statistics)

    def other_terms(self, params: Params, grids: Grids, outputs: Outputs, stage: Stage) -> dict[str, Scalar]:
        return {"sparsity": sparsity(params["head/classifier"])}

"""How part prototypes train: clustering finds them, and then the inserted blocks learn to fit them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax import backbones
from pdisco_jax.backbones.grids import Features, Grid
from pdisco_jax.errors import UserError
from pdisco_jax.methods.base import UNLEARNT, Loss, Method, Stage, Task
from pdisco_jax.methods.head import FULL, unit
from pdisco_jax.methods.network import Inputs, Params, variables
from pdisco_jax.methods.part_clusters import cluster_parts
from pdisco_jax.methods.per_class import cosines
from pdisco_jax.methods.prototypes import clustering, foreground
from pdisco_jax.methods.prototypes.head import PrototypeHead
from pdisco_jax.methods.sample import Sample

_OBJECT = "training/object"  # the weights and the bias that tell a frozen token of the object


class PartPrototypes(Method):
    head_type = PrototypeHead

    def __init__(self, config: ConfigDict, backbone: backbones.Module, task: Task) -> None:
        if not isinstance(backbone, backbones.ViT):
            raise UserError("Part prototypes need a DINOv2 backbone. Change model.backbone.")
        if config.model.foreground == "papr" and not isinstance(task.guide, backbones.ResNetSpec):
            raise UserError("PaPr needs a ResNet as model.guide. The variant `papr` names one.")
        if config.model.foreground == "clustered" and config.model.start != "clustered":
            raise UserError("model.foreground=clustered needs model.start=clustered.")
        super().__init__(config, backbone, task)

    def head_settings(self) -> dict[str, Any]:
        return {"temperature": self.config.model.temperature, "concepts": tuple(self._concepts)}

    def head_group(self, name: str) -> str:
        return UNLEARNT if name == "prototypes" else "classifier"

    def parameter_group(self, name: str) -> str | None:
        return UNLEARNT if name == _OBJECT else super().parameter_group(name)

    def random_start(self, key: PRNGKeyArray) -> Params:
        unset = {_OBJECT: np.zeros(self.network.backbone.spec.width + 1, np.float32)}
        return super().random_start(key) | (unset if self.config.model.foreground == "clustered" else {})

    def clustered_start(self, sample: Sample) -> Params:
        """Every class starts from the same parts, so that a prototype's number means the same in all."""
        head, width = self.network.head, sample.tokens.shape[-1]
        parts = cluster_parts(sample, head.num_parts, self.config.seed)
        means = np.stack([sample.tokens[parts == part].sum(axis=0) for part in range(head.num_parts)])
        background = np.random.default_rng(self.config.seed).normal(0, 0.02, (1, head.num_parts, width))
        shared = np.tile(unit(jnp.asarray(means)), (head.num_classes, 1, 1))
        start = {"head/prototypes": np.concatenate([shared, background], dtype=np.float32)}
        if self.config.model.foreground == "clustered":
            elsewhere, inside = np.column_stack(sample.discriminant(parts < head.num_parts, 2))
            start[_OBJECT] = (inside - elsewhere).astype(np.float32)
        return start

    def stages(self) -> list[Stage]:
        train = self.config.train
        return [Stage("clustering", train.first_epochs, groups=()), Stage("fitting", train.epochs)]

    @property
    def spans_batch(self) -> bool:
        return True

    def loss(self, params: Params, inputs: Inputs, labels: Array, draws: None, stage: Stage) -> Loss:
        network, prototypes = self.network.with_enlargement(1), params["head/prototypes"]
        features = inputs if isinstance(inputs, dict) else self.encode(params, inputs, None)
        tokens, frozen, _ = network.grids(params, features)
        frozen = jax.lax.stop_gradient(frozen)
        if stage.name == "clustering":
            tokens = frozen  # The last inserted block is still the identity, so it need not run.

        patches = clustering.Patches(
            labels, self.find_foreground(params, frozen, features), network.head.num_classes
        )
        similarities = cosines(tokens, prototypes)
        assigned = clustering.assign(similarities, patches)
        outputs = network.read_out(params, tokens, labels)
        terms = {"contrast": clustering.contrast(similarities, assigned, patches)}
        if self._concepts:
            targets = jnp.array(list(self._concepts.values()), float).T[labels]
            terms["concepts"] = optax.sigmoid_binary_cross_entropy(outputs.concepts, targets).mean()
        moved = {"head/prototypes": clustering.updated(prototypes, frozen, assigned, patches)}
        return self.weigh(terms, outputs, labels, moved if stage.name == "clustering" else {})

    def find_foreground(self, params: Params, frozen: Grid, features: Features) -> foreground.Mask:
        choice = self.config.model.foreground
        if choice == "principal":
            return foreground.cut_and_orient(foreground.principal_scores(frozen))
        if choice == "clustered":
            return jnp.matmul(frozen, params[_OBJECT][:-1], precision=FULL) + params[_OBJECT][-1] > 0
        if choice == "none":
            return jnp.ones(frozen.shape[:-1], bool)
        return foreground.most_salient(jax.lax.stop_gradient(features[choice]))

    @property
    def extras(self) -> str:
        return self.config.model.foreground if self.config.model.foreground in ("papr", "rollout") else ""

    def encode(self, params: Params, images: Array, keys: PRNGKeyArray | None) -> Features:
        network = self.network
        features = network.features(params, images, rollout=self.extras == "rollout")
        if self.extras == "papr" and self.task.guide:
            guide = self.task.guide.module(network.backbone.compute)
            seen = network.over_images(functools.partial(guide.features, variables("guide", params)), images)
            features["papr"] = foreground.papr_saliency(seen["tokens"], network.backbone.spec.grid)
        return features

    @functools.cached_property
    def _concepts(self) -> dict[str, np.ndarray]:
        """Which classes have each concept, for those that tell some classes from others."""
        if not self.config.model.concepts:
            return {}
        names = self.task.class_names
        table = {
            concept: np.isin(names, list(holders)) for concept, holders in self.task.read_concepts().items()
        }
        if not (telling := {concept: row for concept, row in table.items() if 0 < row.sum() < len(names)}):
            raise UserError(
                "model.concepts needs class attributes, which this data lacks. "
                "CUB has them in attributes/, and their names in attributes.txt beside its folder."
            )
        return telling

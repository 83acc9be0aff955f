"""How part prototypes train: clustering finds them, and then the inserted blocks learn to fit them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Features, Grid, Params, Spec
from pdisco_jax.config import Setting
from pdisco_jax.discovery.part_clusters import cluster_parts
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.methods.base import (
    Loss,
    Microbatch,
    Reasons,
    Sampler,
    Stage,
    Task,
    because,
)
from pdisco_jax.methods.head import FULL, Head, unit
from pdisco_jax.methods.network import backbone_variables
from pdisco_jax.methods.per_class import PerClassMethod, cosines
from pdisco_jax.methods.prototypes import clustering, foreground
from pdisco_jax.methods.prototypes.head import PrototypeHead
from pdisco_jax.runtime.errors import UserError

_OBJECT = "training/object"  # a linear probe for the foreground: its weights, then its bias


class PartPrototypes(PerClassMethod):
    head_type = PrototypeHead
    spans_batch = True
    settings = {
        "model.inserted_blocks": 1,
        "model.start": Setting("random", ("random", "clustered")),
        "model.temperature": Setting(0.2, positive=True),
        "model.foreground": Setting("principal", ("principal", "rollout", "papr", "none", "clustered")),
        "model.guide": Setting("", free=True, is_backbone=True),
        "model.assignment": Setting("sinkhorn", ("sinkhorn", "nearest")),
        "model.concepts": False,
        "loss.contrast": 0.8,
        "loss.concepts": 1.0,
        "optimizer.schedule": "constant",
        "optimizer.restarts": True,
        "optimizer.reference_batch": 128,
        "optimizer.rates.classifier": 1e-6,
        "train.first_epochs": 1,
        "train.epochs": 5,
    }
    variants = {
        # See docs/prototypes.md.
        "fast": {
            "data.cached_views": 4,
            "data.passes": 2,
            "model.start": "clustered",
            "model.assignment": "nearest",
            "model.second_look": True,
            "model.foreground": "clustered",
            "model.enlargement": 4,
            "optimizer.rates.backbone": 1e-3,
            "optimizer.reference_batch": 32,
            "optimizer.restarts": False,
            "optimizer.schedule": "cosine",
            "train.batch_size": 32,
            "train.first_epochs": 0,
            "train.epochs": 4,
        },
        # The supplement's Table 3.
        "no_foreground": {"model.foreground": "none"},
        "papr": {"model.foreground": "papr", "model.guide": "timm/resnet18.tv_in1k"},
        "rollout": {"model.foreground": "rollout"},
        "concepts": {"model.concepts": True, "optimizer.rates.classifier": 1e-2},
    }

    def __init__(self, config: ConfigDict, spec: Spec, task: Task) -> None:
        if not spec.has_class_token:
            raise UserError("Part prototypes need a ViT as model.backbone.")
        if config.model.foreground == "papr" and task.backbones.get("guide", spec).has_class_token:
            raise UserError("PaPr needs a ResNet as model.guide. The variant `papr` names one.")
        super().__init__(config, spec, task)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        if config.model.foreground == "clustered" and config.model.start != "clustered":
            raise UserError("model.foreground=clustered needs model.start=clustered.")

    @classmethod
    def unused_settings(cls, config: ConfigDict) -> Reasons:
        yield from super().unused_settings(config)
        if config.model.foreground != "papr":
            yield from because("only model.foreground=papr reads it", "model.guide")

    def make_head(self, **fields: Any) -> Head:
        return super().make_head(concepts=tuple(self._concepts), **fields)

    def init(self, key: PRNGKeyArray, sample: Sampler = None) -> Params:
        params, model = super().init(key), self.config.model
        if model.foreground == "clustered":
            params[_OBJECT] = np.zeros(self.network.backbone.spec.width + 1, np.float32)
        return params | (self._clustered(sample()) if sample and model.start == "clustered" else {})

    def _clustered(self, sample: Sample) -> Params:
        """Each class's own look of the same K parts, so that a prototype's number means the same in all."""
        from scipy.cluster.vq import kmeans

        head, seed, tokens = self.network.head, self.config.seed, np.asarray(unit(jnp.asarray(sample.tokens)))
        parts = cluster_parts(sample, head.num_parts, seed, in_groups=False)
        weights = (parts[:, None] == np.arange(head.num_parts)[:, None]) * sample.attention[:, None]
        sums = np.zeros((head.num_classes, head.num_parts, tokens.shape[-1]), np.float32)
        np.add.at(sums, np.asarray(sample.labels), weights @ tokens)
        sums += 1e-2 * sums.mean(axis=0) + 1e-9  # for a class that never shows some part

        rng = np.random.default_rng(seed)
        scenery = rng.choice(
            tokens[parts == head.num_parts] if (parts == head.num_parts).any() else tokens[0], 4096
        )
        background = np.resize(kmeans(scenery, scenery[: head.num_parts])[0], sums[:1].shape)
        params = {"head/prototypes": np.asarray(unit(jnp.concatenate([sums, background])))}
        if self.config.model.foreground == "clustered":
            elsewhere, inside = np.column_stack(sample.discriminant(parts < head.num_parts, 2))
            params[_OBJECT] = (inside - elsewhere).astype(np.float32)
        return params

    def stages(self) -> list[Stage]:
        train = self.config.train
        return [Stage("clustering", train.first_epochs, groups=()), Stage("fitting", train.epochs)]

    def loss(self, params: Params, batch: Microbatch, stage: Stage) -> Loss:
        network, prototypes, (inputs, labels, *_) = self.network, params["head/prototypes"], batch
        assert labels is not None
        if isinstance(inputs, dict):
            features = inputs
        else:
            features = self.network.features(params, inputs) | self.extra_features(params, inputs, batch.key)
        tokens, frozen, _ = network.grids(params, features)
        frozen = jax.lax.stop_gradient(frozen)
        if stage.name == "clustering":
            tokens = frozen  # The last inserted block is still the identity, so it need not run.

        mask = self.find_foreground(params, frozen, features)
        patches = clustering.Patches(labels, mask, network.head.num_classes)
        similarities = cosines(tokens, prototypes)
        if self.config.model.assignment == "sinkhorn":
            assigned = clustering.assign(similarities, patches)
        else:  # By the frozen tokens, or one prototype would draw ever more patches to itself.
            assigned = patches.own(cosines(frozen, prototypes)).argmax(axis=-1)
        outputs = network.apply_head(params, tokens, labels)
        terms = {"contrast": clustering.contrast(similarities, assigned, patches)}
        if self._concepts:
            targets = jnp.array(list(self._concepts.values()), float).T[labels]
            terms["concepts"] = optax.sigmoid_binary_cross_entropy(outputs.concepts, targets).mean()
        moved = {"head/prototypes": clustering.updated(prototypes, frozen, assigned, patches)}
        return Loss(outputs, terms, moved if stage.name == "clustering" else {})

    def find_foreground(self, params: Params, frozen: Grid, features: Features) -> foreground.Mask:
        choice = self.config.model.foreground
        if choice == "principal":
            return foreground.cut_and_orient(foreground.principal_scores(frozen))
        if choice == "clustered":
            return jnp.matmul(frozen, params[_OBJECT][:-1], precision=FULL) + params[_OBJECT][-1] > 0
        if choice == "none":
            return jnp.ones(frozen.shape[:-1], bool)
        return foreground.most_salient(jax.lax.stop_gradient(features[choice]))

    def extra_features(self, params: Params, images: Array, keys: PRNGKeyArray) -> Features:
        network, choice = self.network, self.config.model.foreground
        if choice != "papr":
            return network.features(params, images, rollout=True) if choice == "rollout" else {}
        guide = self.task.backbones["guide"].module(network.backbone.compute)
        variables = backbone_variables(guide.spec, params, "guide")
        tokens = network.chunked(functools.partial(guide.features, variables), images)["tokens"]
        return {"papr": foreground.papr_saliency(tokens, network.backbone.spec.grid)}

    @functools.cached_property
    def _concepts(self) -> dict[str, np.ndarray]:
        """Which classes have each concept, for those that tell some classes from others."""
        if not self.config.model.concepts:
            return {}
        names = self.task.class_names
        table = {key: np.isin(names, list(holders)) for key, holders in self.task.read_concepts().items()}
        if not (telling := {concept: row for concept, row in table.items() if 0 < row.sum() < len(names)}):
            raise UserError(
                "model.concepts needs class attributes, which this data lacks. "
                "CUB has them in attributes/, and their names in attributes.txt beside its folder."
            )
        return telling

"""DINO k-means (Amir et al., 2022), without the CRF. It clusters, and has no classifier."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Grid, Params
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.methods.base import (
    Method,
    Reasons,
    Sampler,
    Stage,
    because,
    training_keys,
)
from pdisco_jax.methods.head import Head, Outputs, closeness, unit
from pdisco_jax.runtime.errors import UserError

_MOST_CLUSTERS = 14
_ELBOW = 0.975
_SALIENT = 0.065  # of an image's range of attention
_VOTES = 0.75  # of the images
_POINTS = 8000
_SOFTNESS = 0.01


class NearestCentre(Head):
    @nn.compact
    def __call__(self, tokens: Grid) -> Outputs:
        shape = (self.num_parts + _MOST_CLUSTERS, tokens.shape[-1])  # the parts', then the background's
        centres = self.buffer("centres", shape)
        parts, background = jnp.split(closeness(unit(tokens), centres), [self.num_parts], axis=-1)
        scores = jnp.concatenate([parts, background.max(axis=-1, keepdims=True)], axis=-1)
        embeddings = jnp.broadcast_to(centres[: self.num_parts], (tokens.shape[0], self.num_parts, shape[1]))
        return Outputs(jax.nn.softmax(self.enlarged(scores) / _SOFTNESS), embeddings)


class DinoKMeans(Method):
    head_type = NearestCentre
    needs_labels = False
    settings = {"model.backbone_mode": "frozen", "model.backbone_output": "keys", "train.epochs": 0}

    @classmethod
    def unused_settings(cls, config: ConfigDict) -> Reasons:
        return because("this method only clusters", *training_keys(config))

    def stages(self) -> list[Stage]:
        return []

    def init(self, key: PRNGKeyArray, sample: Sampler = None) -> Params:
        return self._clustered(sample()) if sample else super().init(key)

    def _clustered(self, sample: Sample) -> Params:
        descriptors = sample.tokens / np.linalg.norm(sample.tokens, axis=-1, keepdims=True)
        points, seed = descriptors.reshape(-1, descriptors.shape[-1]), self.config.seed
        coarse = up_to_the_elbow(points, seed)
        clusters = coarse.predict(points).reshape(descriptors.shape[:2])
        is_object = vote(clusters, sample.attention, coarse.n_clusters)
        objects = descriptors[is_object[clusters]]
        if is_object.all() or len(objects) < self.config.model.num_parts:
            side = "background" if is_object.all() else "foreground"
            raise UserError(f"DINO k-means finds no {side} that these images share. Try another method.")
        parts = _k_means(objects, self.config.model.num_parts, seed).cluster_centers_
        background = np.resize(coarse.cluster_centers_[~is_object], (_MOST_CLUSTERS, points.shape[1]))
        return {"head/centres": np.concatenate([parts, background], dtype=np.float32)}


def up_to_the_elbow(points: Float[np.ndarray, "points width"], seed: int) -> Any:
    """The first k-means whose error is hardly below that of one cluster fewer."""
    before = np.inf
    for count in range(1, min(_MOST_CLUSTERS, len(points)) + 1):
        fitted = _k_means(points, count, seed)
        if (error := -fitted.score(points)) > _ELBOW * before:
            break
        before = error
    return fitted


def vote(
    clusters: Int[np.ndarray, "images patches"], attention: Float[np.ndarray, "images patches"], count: int
) -> Bool[np.ndarray, " count"]:
    """The clusters that are salient in most images."""
    above_least = attention - attention.min(axis=1, keepdims=True)
    saliency = above_least / (above_least.max(axis=1, keepdims=True) + 1e-12)
    members = clusters[..., None] == np.arange(count)
    votes = np.sum(members * saliency[..., None], axis=1) > _SALIENT * members.sum(axis=1)
    return votes.mean(axis=0) >= _VOTES


def _k_means(points: np.ndarray, count: int, seed: int) -> Any:
    from sklearn.cluster import KMeans

    drawn = np.random.default_rng(seed).permutation(len(points))[:_POINTS]
    return KMeans(count, n_init=10, random_state=seed).fit(points[drawn])

"""Finds the loss weights and rates that can change nothing, for any method, by tracing its loss."""

import copy
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from pdisco_jax.backbones.base import Params
from pdisco_jax.methods.base import Method, Microbatch, Stage, training_keys
from pdisco_jax.pipeline.encoder import trace_extras
from pdisco_jax.runtime.devices import BATCH_AXIS


def unused_settings(method: Method, backbones: Params, keys: Collection[str]) -> dict[str, str]:
    """Why each of these settings can change nothing, for those that cannot. Nothing is compiled."""
    config, reasons = method.config, method.config.unused()
    if not (stages := [stage for stage in method.stages() if stage.epochs]):
        idle = [key for key in training_keys(config) if not (key == "train.epochs" and method.stages())]
        return dict.fromkeys(idle, "it takes no gradient steps") | reasons
    if not method.network.classifies:
        reasons["train.label_smoothing"] = "it has no classifier"

    params = backbones | jax.eval_shape(lambda: method.init(jax.random.key(0)))
    groups = set(map(method.group_of, params))
    for group in config.optimizer.rates:
        if group not in groups or not any(x.groups is None or group in x.groups for x in stages):
            reasons[f"optimizer.rates.{group}"] = "no parameter learns at that rate"
    if "data.cached_views" in keys and not (config.data.augment or trace_extras(method, params).is_random):
        reasons["data.cached_views"] = "with no augmentation, an image has one view"

    if weights := [key for key in keys if key.startswith("loss.")]:
        weighted = copy.deepcopy(config).override(dict.fromkeys(weights, 1))  # a term at 0 may be skipped
        probe = type(method)(weighted, method.network.spec, method.task)
        live = {f"loss.{name}" for stage in stages for name in _live_terms(probe, params, stage)}
        reason = "that loss reaches no parameter that learns"
        if config.optimizer.rates.get("prototypes") == 0:
            reason += ": the parts are fixed, as in the fast recipe, by optimizer.rates.prototypes=0"
        reasons |= dict.fromkeys(set(weights) - live, reason)
    return reasons


def _live_terms(method: Method, params: Params, stage: Stage) -> set[str]:
    """The terms that depend on a parameter with a rate. JAX calls a derivative's rule only for those."""
    live, count, side = set[str](), method.config.train.group_size, method.network.view.size

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def watched(name: str, term: jax.Array) -> jax.Array:
        return term

    @watched.defjvp
    def _(name: str, terms: tuple, tangents: tuple) -> tuple:
        live.add(name)
        return *terms, *tangents

    def trace(params: Params, images: jax.Array) -> None:
        labels = jnp.zeros(count, int) if method.task.class_names else None
        batch = Microbatch(images, labels, jax.random.key(0), jnp.arange(count))

        def terms(learning: Params) -> list[jax.Array]:
            loss = method.loss(params | learning, batch, stage)
            return [watched(name, term) for name, term in method.terms(loss, labels).items()]

        learning = {name: x for name, x in params.items() if method.rate(name, stage)}
        jax.jvp(terms, (learning,), (learning,))

    images = jax.ShapeDtypeStruct((1, count, side, side, 3), jnp.float32)
    jax.eval_shape(jax.vmap(trace, in_axes=(None, 0), axis_name=BATCH_AXIS), params, images)
    return live

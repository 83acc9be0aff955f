"""Starts a run from a trained model, on the same classes or on others. Parts keep their numbers."""

import dataclasses

import jax
import numpy as np

from pdisco_jax.backbones.base import Params
from pdisco_jax.config import Config
from pdisco_jax.config.registry import import_method
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.views import UNNORMALISED
from pdisco_jax.methods.base import Method
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights.model import Model

_ARCHITECTURE = ("model.num_parts", "model.modulation", "model.inserted_blocks", "model.backbone_output")


def follow(config: Config, parent: Model) -> None:
    """Gives `config` the model's settings, except those that the user chose and the weights allow."""
    if not issubclass(import_method(config.method).head_type, type(parent.head)):
        raise UserError(f"The model to start from is of {parent.method}. Use a config of that method.")
    stored = {f"model.{name}": getattr(parent.head, name) for name in parent.head.field_names()} | {
        "model.enlargement": config.model.enlargement,
        "model.concepts": bool(parent.head.concepts),
        "model.inserted_blocks": parent.backbone.inserted,
        "model.backbone_output": parent.backbone.output,
        "data.image_size": parent.backbone.image_size,
        "data.normalise": parent.normalisation != UNNORMALISED,
        "data.framing": parent.framing,
        "model.second_look": parent.second_look and config.model.second_look,
    }
    current, chosen = dict(flatten(config)), config.chosen()
    for key in set(_ARCHITECTURE) & set(chosen) & stored.keys():
        if current[key] != stored[key] and not (key == "model.num_parts" and config.data.teach):
            raise UserError(f"{key} is {current[key]}, but the model to start from has {stored[key]}.")
    config.adopt({key: x for key, x in stored.items() if key in current and key not in chosen})


def inherited_head(parent: Model, method: Method, fresh: Params) -> Params:
    """The model's head, with classes matched by name. A new class starts as the mean of the old ones."""
    network, names, count = method.network, tuple(method.task.class_names), parent.head.num_classes
    before = parent.class_names or (names if len(names) == count else ())
    if parent.head.concepts != network.head.concepts:
        raise UserError("The model to start from has other concepts than this run. Train a new one.")
    larger = dataclasses.replace(network, head=network.head.clone(num_classes=len(names) + 1))
    larger_shapes, params = jax.eval_shape(larger.init_head, jax.random.key(0)), dict(fresh)
    for name in fresh.keys() & parent.params.keys():
        x, shape = parent.params[name], fresh[name].shape
        class_axes = np.flatnonzero(np.not_equal(shape, larger_shapes[name].shape))
        if names != before and len(class_axes) > 1:
            continue  # It relates classes to each other, which a mean cannot.
        for axis in class_axes if names != before else ():
            rows = np.moveaxis(x, axis, 0)
            mean = rows[:count].mean(axis=0)
            matched = [rows[before.index(label)] if label in before else mean for label in names]
            x = np.stack([*matched, *rows[count:]], axis)  # rows past the classes' are the background's
        if x.shape != shape:
            raise UserError(f"The model to start from has {name} of shape {x.shape}, not {shape}.")
        params[name] = x
    return params

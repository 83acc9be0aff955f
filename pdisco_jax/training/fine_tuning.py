"""Starts a run from a trained model, on the same classes or on others. Parts keep their numbers."""

import dataclasses

import jax
import numpy as np

from pdisco_jax.backbones.base import Params
from pdisco_jax.config import Config
from pdisco_jax.config.registry import import_method
from pdisco_jax.config.settings import check_together, flatten
from pdisco_jax.data.views import UNNORMALISED
from pdisco_jax.methods.base import Method
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError

_ARCHITECTURE = ("model.num_parts", "model.modulation", "model.inserted_blocks", "model.backbone_output")


def adopt_parent_settings(config: Config, parent: PartModel) -> None:
    """Gives `config` the model's settings, except those that the user chose and the weights allow."""
    network, head = parent.network, parent.network.head
    if not issubclass(import_method(config.method).head_type, type(head)):
        raise UserError(f"The model to start from is of {parent.method}. Use a config of that method.")
    stored = {f"model.{name}": getattr(head, name) for name in head.field_names()} | {
        "model.enlargement": config.model.enlargement,
        "model.concepts": bool(head.concepts),
        "model.inserted_blocks": network.spec.inserted,
        "model.backbone_output": network.spec.output,
        "data.image_size": network.spec.image_size,
        "data.normalise": network.normalisation != UNNORMALISED,
        "data.framing": network.framing,
        # Teaching needs a localiser, which is then fitted if the parent has none.
        "model.second_look": config.model.second_look and bool(parent.localizer or config.data.teach),
    }
    current, chosen = dict(flatten(config)), config.chosen()
    for key in set(_ARCHITECTURE) & set(chosen) & stored.keys():
        if current[key] != stored[key] and not (key == "model.num_parts" and config.data.teach):
            raise UserError(f"{key} is {current[key]}, but the model to start from has {stored[key]}.")
    config.adopt({key: x for key, x in stored.items() if key in current and key not in chosen})
    check_together(config)


def inherited_head(parent: PartModel, method: Method, fresh: Params) -> Params:
    """The model's head, with classes matched by name. A new class starts as the mean of the old ones."""
    network, names = method.network, tuple(method.task.class_names)
    count = parent.network.head.num_classes
    old_names = parent.class_names or (names if len(names) == count else ())
    if parent.network.head.concepts != network.head.concepts:
        raise UserError("The model to start from has other concepts than this run. Train a new one.")
    # An axis runs over the classes if it grows in a head with one class more.
    larger = dataclasses.replace(network, head=network.head.clone(num_classes=len(names) + 1))
    larger_shapes = jax.eval_shape(larger.init_head, jax.random.key(0))

    params = dict(fresh)
    for name in fresh.keys() & parent.params.keys():
        value, shape = parent.params[name], fresh[name].shape
        class_axes = np.flatnonzero(np.not_equal(shape, larger_shapes[name].shape))
        if names != old_names and len(class_axes) > 1:
            continue  # It relates classes to each other, which a mean cannot.
        if names != old_names and len(class_axes) == 1:
            rows = np.moveaxis(value, class_axes[0], 0)
            mean = rows[:count].mean(axis=0)
            matched = [rows[old_names.index(label)] if label in old_names else mean for label in names]
            value = np.stack([*matched, *rows[count:]], class_axes[0])  # Later rows are the background's.
        if value.shape != shape:
            raise UserError(f"The model to start from has {name} of shape {value.shape}, not {shape}.")
        params[name] = value
    return params

"""What the shared step and loop need from a method. docs/research.md shows how to write one."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Features, Grids, Params, Spec
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.config import registry
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.dataset import Concepts
from pdisco_jax.data.views import UNNORMALISED, Normalisation, View
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.methods.head import Head, Outputs
from pdisco_jax.methods.network import Inputs, Network
from pdisco_jax.runtime.errors import UserError

Scalar = Float[Array, ""]
Reasons = Iterator[tuple[str, str]]  # a setting's key, and why it can change nothing
Sampler = Callable[[], Sample] | None

BUFFERS = "buffers"  # the group of parameters that change, but not by gradients

_TRAINING_KEYS = (
    r"optimizer|loss|data\.(aug|bright|passes|repeat|cached_views)|train\.(epochs|batch|group|label)"
)


@dataclasses.dataclass(frozen=True)
class Task:
    """What a method is told of the data, and of the other backbones that its settings name."""

    class_names: Sequence[str] = ()  # empty with no labels
    read_concepts: Callable[[], Concepts] = dict
    backbones: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    dropped_parts: tuple[int, ...] = ()  # the head's parts, from 0, that `pdisco edit` made background


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stretch of training. It starts with a fresh optimiser."""

    name: str
    epochs: int
    groups: tuple[str, ...] | None = None  # the parameter groups that learn; None is all
    schedule_from: int | None = 0  # the schedule's epoch at its start; None holds the rates
    # Gives parameters to replace at its end, from all of them and each training image's label and outputs.
    finish: Callable[[Params, Iterable[tuple[int, Outputs]]], Params] | None = None


class Microbatch(NamedTuple):
    """The images that one device holds at a time."""

    inputs: Inputs
    labels: Int[Array, " batch"] | None
    key: PRNGKeyArray  # the step's, alike on all devices
    indices: Int[Array, " batch"]  # in the global batch. Fold them into `key` for an image's own draws


class Loss(NamedTuple):
    """One device's results. The step adds classification, and weights each term by its `loss.` setting."""

    outputs: Outputs
    terms: dict[str, Scalar]
    buffers: Params  # new values


class Method:
    """A head, and the way to train it. Only `head_type` is required."""

    head_type: ClassVar[type[Head]]  # its fields are filled from `config.model`
    # Both tables add to those of the base classes, and None removes an entry.
    settings: ClassVar[dict[str, Any]] = {}  # a `Setting` or a default, by dotted key
    variants: ClassVar[dict[str, Any]] = {
        "fast": {"data.augment": False, "model.backbone_mode": "frozen", "model.second_look": True},
        "frozen": {"model.backbone_mode": "frozen"},
        "cached": {"model.backbone_mode": "frozen", "data.cached_views": 4},
    }
    needs_labels: ClassVar[bool] = True
    smallest_grid: ClassVar[int] = 1
    spans_batch: ClassVar[bool] = False  # whether the loss needs the whole batch in one microbatch
    l2_groups: ClassVar[tuple[str, ...] | None] = None  # that `optimizer.l2` acts on; None is all

    def __init_subclass__(cls) -> None:
        registry.register(cls)

    def __init__(self, config: ConfigDict, spec: Spec, task: Task) -> None:
        if self.needs_labels and not task.class_names:
            raise UserError(f"{config.method} needs labels. Give some, or use pdiscoformer, which does not.")
        if spec.grid < self.smallest_grid:
            raise UserError(f"{config.method} needs a grid of {self.smallest_grid}. Raise data.image_size.")
        self.config, self.task = config, task
        normalisation = Normalisation(spec.mean, spec.std) if config.data.normalise else UNNORMALISED
        self.network = Network(spec.module(Compute()), self.make_head(), normalisation, config.data.framing)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        """Raises UserError if the method's settings contradict each other."""

    @classmethod
    def unused_settings(cls, config: ConfigDict) -> Reasons:
        """Settings that others make idle. Idle loss weights and rates are found by tracing the loss."""
        if not config.data.augment:
            yield from because("data.augment is false", "data.augmentation", "data.brightness")
        if config.optimizer.schedule != "step":
            yield from because("the schedule is not `step`", "optimizer.drop_every", "optimizer.drop_to")
        if config.model.init_from:
            yield from because("the run starts from a trained model", "model.backbone", "model.start")
        if config.model.second_look:
            yield from because("the outline sets the maps' resolution", "model.enlargement")
        if cls.spans_batch:
            yield from because("this method takes each batch whole", "train.group_size")

    def make_head(self, **fields: Any) -> Head:
        """The head for training, whose maps are on the tokens' grid."""
        model = self.config.model
        given: Any = {name: model[name] for name in self.head_type.field_names() if name in model}
        given |= {"num_classes": len(self.task.class_names), "enlargement": 1}
        return self.head_type(**given | fields)

    def init(self, key: PRNGKeyArray, sample: Sampler = None) -> Params:
        """The head's parameters, and any buffers of the method's own.

        `sample` gives features of the training images. It is None when only the shapes matter.
        """
        return self.network.init_head(key)

    def taught_head(self, linear: Float[np.ndarray, "channels width+1"]) -> Params:
        """Head parameters whose maps are the softmax of this linear map of the tokens, with its bias last.

        The bias is minus infinity for a part that no mask shows.
        """
        raise NotImplementedError

    def stages(self) -> list[Stage]:
        return [Stage("training", self.config.train.epochs)]

    def loss(self, params: Params, batch: Microbatch, stage: Stage) -> Loss:
        """Runs on each device, inside `shard_map`."""
        grids, buffers = self.apply_backbone(params, batch.inputs)
        outputs, head_buffers = self.network.train_head(params, grids.tokens)
        return Loss(outputs, {}, buffers | head_buffers)

    def constrain(self, trained: Params) -> Params:
        """Runs after each update."""
        return trained

    def extra_features(self, params: Params, images: Array, keys: PRNGKeyArray) -> Features:
        """What the loss needs cached beside a frozen backbone's features. Each image has a key."""
        return {}

    # The rest is for methods and the loop to call, not to override.

    def apply_backbone(self, params: Params, inputs: Inputs) -> tuple[Grids, Params]:
        """The backbone's outputs in training, and its new running statistics."""
        if self.trains_batch_norms(params):
            return self.network.train_backbone(params, inputs)
        return self.network.grids(params, inputs), {}

    def trains_batch_norms(self, names: Iterable[str]) -> bool:
        return any(name.startswith("backbone/") and self.group_of(name) == BUFFERS for name in names)

    @property
    def view(self) -> View:
        """How training images are cut and augmented."""
        data = self.config.data
        changes = {"augmentation": data.augmentation, "brightness": data.brightness} if data.augment else {}
        return dataclasses.replace(self.network.view, **changes)

    def group_of(self, name: str) -> str | None:
        """A parameter's key in `optimizer.rates`, or `BUFFERS`, or None if it is frozen."""
        (scope, top, *_), network = name.split("/"), self.network
        if scope == "backbone" and network.backbone.spec.is_trained(name, self.config.model.backbone_mode):
            return BUFFERS if network.backbone.spec.is_buffer(name) else "backbone"
        if scope in ("backbone", *self.task.backbones):
            return None
        is_learnt = scope == "head" and network.collection_of(name) == "params"
        return network.head.rate_groups.get(top, "classifier") if is_learnt else BUFFERS

    def rate(self, name: str, stage: Stage) -> float:
        group = self.group_of(name)
        learns = group not in (None, BUFFERS) and (stage.groups is None or group in stage.groups)
        return self.config.optimizer.rates[group] if learns else 0.0

    def terms(self, loss: Loss, labels: Array | None) -> dict[str, Scalar]:
        """The method's terms, after classification if there are labels and logits."""
        if labels is None or loss.outputs.logits is None:
            return loss.terms
        smoothing = self.config.train.label_smoothing
        return {"classification": classification(loss.outputs.logits, labels, smoothing), **loss.terms}

    def total_loss(self, terms: Mapping[str, Scalar]) -> Scalar:
        weights = self.config.loss
        if unweighted := [name for name in terms if name not in weights]:
            raise UserError(f"A loss has no weight. Add 'loss.{unweighted[0]}' to the method's `settings`.")
        return jnp.asarray(sum(weights[name] * term for name, term in terms.items() if weights[name]), float)


def because(reason: str, *keys: str) -> Reasons:
    return ((key, reason) for key in keys)


def training_keys(config: ConfigDict) -> list[str]:
    """The settings that only gradient steps read."""
    return [key for key, _ in flatten(config) if re.match(_TRAINING_KEYS, key)]


def classification(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], smoothing: float = 0.0
) -> Scalar:
    """Cross-entropy with label smoothing."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets).mean()

"""What the shared step, loop and evaluation need from a method."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax import backbones
from pdisco_jax.backbones.grids import Features, Grids
from pdisco_jax.backbones.resnet import ResNetSpec
from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.data.dataset import Concepts
from pdisco_jax.data.transforms import UNNORMALISED, Normalisation, View
from pdisco_jax.errors import UserError
from pdisco_jax.methods.head import Head, Outputs
from pdisco_jax.methods.network import Inputs, Network, Params, is_statistic, with_batch_statistics
from pdisco_jax.methods.sample import Sample

Scalar = Float[Array, ""]

UNLEARNT = "unlearnt"  # the group of parameters that change, but not by gradients


@dataclasses.dataclass(frozen=True)
class Task:
    """What a method is told of the data, and of a second backbone under "guide/" if the config names one."""

    class_names: Sequence[str]
    read_concepts: Callable[[], Concepts] = dict
    guide: backbones.Spec | None = None


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stretch of training. It starts with a fresh optimiser."""

    name: str
    epochs: int
    groups: tuple[str, ...] | None = None  # the parameter groups that learn; None is all
    schedule_from: int | None = 0  # the schedule's epoch at its start; None holds the rates
    projects: bool = False  # whether each prototype then becomes its nearest training patch


class Loss(NamedTuple):
    """One device's. Its mean over devices counts."""

    total: Scalar
    logged: dict[str, Array]
    updates: Params  # new values of the `UNLEARNT` group


class Method(abc.ABC):
    """A head, and the way to train it."""

    head_type: ClassVar[type[Head]]
    draws_extras: ClassVar[bool] = False  # whether they depend on `encode`'s keys

    def __init__(self, config: ConfigDict, backbone: backbones.Module, task: Task) -> None:
        self.config, self.task = config, task
        head = self.head_type(
            config.model.num_parts, len(task.class_names), config.model.enlargement, **self.head_settings()
        )
        normalisation = Normalisation() if config.data.normalise else UNNORMALISED
        self.network = Network(backbone, head, normalisation, config.data.framing)

    def head_settings(self) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def head_group(self, name: str) -> str | None:
        """The key in `optimizer.rates` that trains this parameter of the head, or `UNLEARNT`, or None."""

    @abc.abstractmethod
    def loss(self, params: Params, inputs: Inputs, labels: Array, draws: Any, stage: Stage) -> Loss: ...

    # The rest have defaults that suit a plain method.

    def stages(self) -> list[Stage]:
        return [Stage("training", self.config.train.epochs)]

    def draw(self, key: PRNGKeyArray, index: Int[Array, ""]) -> Any:
        """All that is random for the image at `index` of the global batch, given the step's key."""
        return None

    def random_start(self, key: PRNGKeyArray) -> Params:
        """The head's parameters, and any others that only training needs."""
        return self.network.init_head(key)

    def clustered_start(self, sample: Sample) -> Params:
        """Those of them that clustering can set."""
        raise UserError(f"The method {self.config.method} has no clustered start. Set model.start=random.")

    def constrain(self, trained: Params) -> Params:
        """Runs after each update."""
        return trained

    def has_l2(self, name: str) -> bool:
        return True

    @property
    def spans_batch(self) -> bool:
        """Whether the loss needs the whole batch at once, so that gradients cannot be accumulated."""
        return self._learns_statistics

    @property
    def extras(self) -> str:
        """Names all that `encode` adds to the backbone's features, so that caches can be told apart."""
        return ""

    def encode(self, params: Params, images: Array, keys: PRNGKeyArray) -> Features:
        """All that `loss` needs of each image, as far as a frozen backbone decides it."""
        return self.network.features(params, images)

    # What methods and the loop share.

    @property
    def view(self) -> View:
        """For training."""
        data = self.config.data
        changes = {"augmentation": data.augmentation, "brightness": data.brightness} if data.augment else {}
        return dataclasses.replace(self.network.view, **changes)

    def parameter_group(self, name: str) -> str | None:
        """None if it is frozen."""
        scope, _, inner = name.partition("/")
        if scope == "head":
            return UNLEARNT if is_statistic(name) else self.head_group(inner)
        if scope == "backbone" and _is_trained(
            self.network.backbone.spec, inner, self.config.model.backbone_mode
        ):
            return UNLEARNT if is_statistic(name) else "backbone"
        return None

    def rate(self, name: str, stage: Stage) -> float:
        group = self.parameter_group(name)
        learns = group != UNLEARNT and (stage.groups is None or group in stage.groups)
        return self.config.optimizer.rates[group] if learns else 0.0

    def backbone_pass(self, params: Params, inputs: Inputs) -> tuple[Grids, Params]:
        """The grids in training, and the backbone's new running statistics."""
        if not self._learns_statistics:
            return self.network.grids(params, inputs), {}
        assert not isinstance(inputs, dict)
        return with_batch_statistics(self.network.backbone, "backbone", params, inputs)

    def weigh(self, terms: Mapping[str, Scalar], outputs: Outputs, labels: Array, updates: Params) -> Loss:
        """Adds classification to the terms, and sums them with the config's weights."""
        terms = {
            "classification": classification(outputs.logits, labels, self.config.train.label_smoothing),
            **terms,
        }
        weights = self.config.loss
        total = jnp.asarray(sum(weights[name] * term for name, term in terms.items() if weights[name]), float)
        logged = {f"loss/{name}": term for name, term in terms.items()} | {
            "train/top1": 100 * jnp.mean(outputs.logits.argmax(-1) == labels),
            "part_usage": jax.nn.one_hot(outputs.maps.argmax(-1), outputs.maps.shape[-1]).mean(
                axis=(0, 1, 2)
            ),
        }
        return Loss(total, logged, updates)

    @property
    def _learns_statistics(self) -> bool:
        return (
            isinstance(self.network.backbone.spec, ResNetSpec) and self.config.model.backbone_mode == "full"
        )


def classification(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], smoothing: float = 0.0
) -> Scalar:
    """The parts tell the class."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets).mean()


def _is_trained(spec: backbones.Spec, name: str, mode: str) -> bool:
    if isinstance(spec, ViTSpec) and name.startswith(tuple(f"block_{n}/" for n in spec.insertions)):
        return True
    return mode == "full" or (mode == "tokens" and name in ("class_token", "registers", "positions"))

"""Decides, before any work, which pieces of its model a run inherits, fits or is taught."""

import dataclasses
import enum

from pdisco_jax.data.dataset import Dataset
from pdisco_jax.methods.base import Method
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError


class Origin(enum.Enum):
    """Where one piece of a model comes from."""

    NONE = "the model has none"
    INHERIT = "from the model that the run starts from"
    FIT = "from the training photos alone"
    TEACH = "from masks of the parts"


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does before its first gradient step.

    Attributes:
      localizer: never TEACH.
      refiner: TEACH if it follows the taught head's own background.
      parts: the head. With FIT, the method starts it as its settings say. With TEACH the classifier starts
        afresh, since what it reads has changed.
      corrects_localizer: whether masks then correct the localiser, if it misses their objects.
      corrects_refiner: whether masks of whole objects then correct the refiner.
    """

    localizer: Origin
    refiner: Origin
    parts: Origin
    corrects_localizer: bool = False
    corrects_refiner: bool = False


def make_plan(method: Method, dataset: Dataset, parent: PartModel | None) -> Plan:
    """The plan for a run, or a `UserError` if its method, its masks and its parent do not go together."""
    config = method.config
    has_part_masks = bool(dataset.taught_parts)
    has_object_masks = bool(dataset.taught) and not has_part_masks
    if has_part_masks and type(method).taught_head is Method.taught_head:
        raise UserError(f"{config.method} can be taught objects, and not parts. Use --config=folder.")
    if config.model.second_look or (config.model.get("start") == "clustered" and parent is None):
        require_class_token(method)

    parts = Origin.TEACH if has_part_masks else Origin.INHERIT if parent else Origin.FIT
    if not config.model.second_look:  # The config has refused masks already.
        return Plan(Origin.NONE, Origin.NONE, parts)

    localizer = Origin.INHERIT if parent and parent.localizer else Origin.FIT
    if has_part_masks:
        refiner = Origin.TEACH
    elif parent is None or parent.refiner is None or (has_object_masks and parent.refiner.probe is None):
        refiner = Origin.FIT
    else:
        refiner = Origin.INHERIT
    return Plan(localizer, refiner, parts, bool(dataset.taught), has_object_masks)


def require_class_token(method: Method) -> None:
    """The foreground is found from the class token's attention."""
    if not method.network.spec.has_class_token:
        raise UserError(
            "model.start=clustered, model.second_look and --teach need a ViT as model.backbone. "
            "With a ResNet or a ConvNeXt, set them to random and false, and give no masks to teach."
        )

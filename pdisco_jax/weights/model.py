"""The folder that holds a model whole."""

import dataclasses
import json
from typing import Any

import numpy as np
import pydantic
from etils import epath

from pdisco_jax.backbones.base import Params, within
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.config.registry import import_method, stored_method
from pdisco_jax.data.images.intensity import Scale
from pdisco_jax.data.views import Normalisation
from pdisco_jax.masks.localizer import Localizer
from pdisco_jax.masks.refiner import CrfRefiner
from pdisco_jax.methods.network import Network
from pdisco_jax.pipeline.calibration import Calibration
from pdisco_jax.pipeline.exemplars import read_exemplars
from pdisco_jax.pipeline.model import PartModel, Parts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, write_json
from pdisco_jax.weights import migrations
from pdisco_jax.weights.backbone import Backbone, family_of
from pdisco_jax.weights.description import Description
from pdisco_jax.weights.formats import CARD_FILE, CONFIG_FILE, FORMAT_VERSION, MODEL_FOLDER, read_versioned
from pdisco_jax.weights.tensors import WEIGHTS_FILE, read_tensors, write_tensors

# The stored tensors that are not the network's.
_LOCALIZER_PROBE, _REFINER_PROBE = "foreground/first_look", "foreground/second_look"
_REFERENCES = "trust/references"


def save_model(model: PartModel, folder: epath.Path, card: str = "") -> None:
    """Writes a new model folder, whole or not at all. `card` is the text of its README."""
    tensors = all_weights(model)
    if model.calibration.references is not None:
        tensors[_REFERENCES] = model.calibration.references
    with atomically(folder) as draft:
        write_tensors(draft / WEIGHTS_FILE, tensors)
        if card:
            (draft / CARD_FILE).write_bytes(card.encode())
        write_json(draft / CONFIG_FILE, describe(model))


def all_weights(model: PartModel) -> Params:
    """The network's parameters and the probes, under their stored names."""
    weights = dict(model.params)
    if model.localizer:
        weights[_LOCALIZER_PROBE] = model.localizer.probe
    if model.refiner and model.refiner.probe is not None:
        weights[_REFINER_PROBE] = model.refiner.probe
    return weights


def backbone_of(model: PartModel) -> Backbone:
    return Backbone(model.network.spec, within("backbone", model.params))


def describe(model: PartModel) -> dict[str, Any]:
    """The content of `config.json`, which a `Description` reads."""
    network, refiner, calibration = model.network, model.refiner, model.calibration
    return {
        "format_version": FORMAT_VERSION,
        "method": model.method,
        "backbone": {"kind": network.spec.kind, **dataclasses.asdict(network.spec)},
        "head": {name: getattr(network.head, name) for name in network.head.field_names()},
        "preprocessing": {
            "image_size": network.spec.image_size,
            "framing": network.framing,
            "second_look": model.localizer is not None,
            **dataclasses.asdict(network.normalisation),
            "intensity": model.intensity._asdict() if isinstance(model.intensity, Scale) else model.intensity,
        },
        "class_names": model.class_names,
        "parts": {
            "names": model.parts.names,
            "merged": model.parts.merged,
            "taught": refiner is not None and refiner.probe is None,
            "follow_edges": refiner is not None and refiner.parts_follow_edges,
        },
        "trust": {
            "temperature": calibration.temperature,
            "most_distance": calibration.most_distance,
            "most_doubt": calibration.most_uncertainty,
        },
        "trained_on": " ".join(sorted(model.trained_on)),
    }


def read_model(folder: epath.Path, method: str | None = None, tensors: Params | None = None) -> PartModel:
    """Opens a model folder of any format.

    Args:
      folder: it holds `config.json` and the weights.
      method: stands in for a stored one that is not bundled, since only the user may choose an import.
      tensors: the weights, if they have been read already.
    """
    stored = read_versioned(folder / CONFIG_FILE)
    tensors = tensors or read_tensors(folder / WEIGHTS_FILE)
    try:
        description = Description.model_validate_json(json.dumps(migrations.upgrade_description(stored)))
        model = _build(description, tensors, method)
        shapes = _expected_shapes(model, description)
    except UserError:
        raise
    except Exception as error:  # A number that is out of range fails wherever the network first uses it.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if isinstance(error, pydantic.ValidationError):
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise UserError(
            f"{folder / CONFIG_FILE} describes no model that this release knows ({reason[:160]})."
        ) from error
    if {name: x.shape for name, x in tensors.items() if name != _REFERENCES} != shapes:
        raise UserError(f"The weights in {folder} do not fit its {CONFIG_FILE}. Restore both from one model.")
    exemplars = read_exemplars(folder)  # only before format 3
    if not exemplars and folder.name == MODEL_FOLDER:
        exemplars = read_exemplars(folder.parent)
    return model.replace(exemplars=exemplars)


def _build(description: Description, tensors: Params, method: str | None) -> PartModel:
    is_users_own = ":" in description.method
    owner = import_method(method) if method and is_users_own else stored_method(description.method)
    backbone = dict(description.backbone)
    spec = _construct(family_of(backbone.pop("kind")).SPEC, backbone)
    head = _construct(owner.head_type, description.head)
    preprocessing, parts, trust = description.preprocessing, description.parts, description.trust
    normalisation = Normalisation(preprocessing.mean, preprocessing.std)

    localizer = refiner = None
    if preprocessing.second_look:  # A probe that is missing is refused with the other shapes.
        localizer = Localizer(tensors.get(_LOCALIZER_PROBE, np.zeros(0)))
        refiner = CrfRefiner(tensors.get(_REFINER_PROBE), parts.follow_edges)
    references = None if trust.most_distance is None else tensors[_REFERENCES]
    return PartModel(
        network=Network(spec.module(Compute()), head, normalisation, preprocessing.framing),
        params=within("backbone", tensors) | within("head", tensors),
        localizer=localizer,
        refiner=refiner,
        parts=Parts(parts.names, parts.merged),
        calibration=Calibration(trust.temperature, trust.most_distance, trust.most_doubt, references),
        intensity=preprocessing.intensity,
        method=description.method,
        class_names=description.class_names,
        trained_on=frozenset(description.trained_on.split()),
    )


def _construct(owner: Any, values: dict[str, Any]) -> Any:
    """An instance of a family's or a method's own dataclass, whose numbers and strings are checked first."""
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
    types = {field.name: field.type for field in dataclasses.fields(owner)}
    plain: dict[str, Any] = {
        name: (types[name], ...) for name in values if types.get(name) in (int, float, bool, str)
    }
    pydantic.create_model("Fields", **plain).model_validate(values, strict=True)
    return owner(**values)


def _expected_shapes(model: PartModel, description: Description) -> dict[str, tuple[int, ...]]:
    """The shapes of the stored weights, once the description is known to agree with itself."""
    network, head = model.network, model.network.head
    if getattr(head, "temperature", 1) <= 0 or head.enlargement <= 0:
        raise ValueError("the head's temperature and enlargement must be above 0")
    if isinstance(model.intensity, Scale) and model.intensity.white <= model.intensity.black:
        raise ValueError("its intensity's white must be above its black")
    if network.spec.image_size <= 0:
        raise ValueError("the backbone's grid and patch size must be above 0")
    if model.class_names and network.classifies and len(model.class_names) != head.num_classes:
        raise ValueError(f"it names {len(model.class_names)} classes, and has {head.num_classes}")
    if len(model.part_names) != model.num_parts or len(model.parts.merged) not in (0, head.num_parts):
        raise ValueError(f"its `parts` are not the {head.num_parts} of its head")
    shapes = network.shapes()
    if model.localizer:
        shapes[_LOCALIZER_PROBE] = (network.spec.width + 1,)
        if not description.parts.taught:
            shapes[_REFINER_PROBE] = (network.spec.width + 1,)
    return shapes

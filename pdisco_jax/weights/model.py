"""A trained model, and the folder that holds it whole."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.backbones.base import Params, Spec
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.config.registry import import_method, stored_method
from pdisco_jax.data.annotations.taught_masks import default_name
from pdisco_jax.data.views import Normalisation
from pdisco_jax.methods.head import Head
from pdisco_jax.methods.network import Network, within
from pdisco_jax.metrics.trust import Trust
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, read_json, write_json
from pdisco_jax.weights.backbone import Backbone, family_of
from pdisco_jax.weights.exemplars import Exemplars, read_exemplars
from pdisco_jax.weights.settings import CONFIG_FILE
from pdisco_jax.weights.tensors import WEIGHTS_FILE, read_tensors, write_tensors

FORMAT_VERSION = 3  # 1 had no second look, and 2 no perceptual hashes, part names or flags
_JSON_TYPES: dict[Any, tuple[type, ...]] = {int: (int,), float: (int, float), bool: (bool,), str: (str,)}
_REFERENCES = "trust/references"
CARD_FILE = "README.md"
MODEL_FOLDER, METRICS_FILE = "model", "metrics.json"  # inside a run


@dataclasses.dataclass(frozen=True)
class Model:
    method: str
    backbone: Spec
    head: Head
    params: Params = dataclasses.field(repr=False)
    class_names: tuple[str, ...] | None = None  # the authors' checkpoints have none
    normalisation: Normalisation = dataclasses.field(default_factory=Normalisation)
    framing: str = "centre"
    exemplars: Exemplars = dataclasses.field(default_factory=dict, repr=False)
    trained_on: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)  # see `scans.marks_of`
    second_look: bool = False
    taught_parts: bool = False
    follows_edges: bool = False
    merged: tuple[int, ...] = ()  # as in `Network`
    given_names: tuple[str, ...] = ()  # of the parts, or "" for one that has none
    trust: Trust = dataclasses.field(default_factory=Trust)

    def network(self, compute: Compute) -> Network:
        return Network(
            self.backbone.module(compute),
            self.head,
            self.normalisation,
            self.framing,
            self.second_look,
            self.taught_parts,
            self.follows_edges,
            self.merged,
        )

    @property
    def part_names(self) -> tuple[str, ...]:
        names = self.given_names or ("",) * max(self.merged, default=self.head.num_parts)
        return tuple(name or default_name(number) for number, name in enumerate(names, start=1))

    @property
    def classifies(self) -> bool:
        return self.network(Compute()).classifies

    def without_head(self) -> Backbone:
        return Backbone(self.backbone, within("backbone", self.params))

    def names_for(self, class_names: Sequence[str]) -> tuple[str, ...]:
        """A data set's class names as this model's, which their count must allow."""
        if not class_names:
            return tuple(map(str, range(self.head.num_classes)))
        if len(class_names) != self.head.num_classes:
            raise UserError(
                f"The model has {self.head.num_classes} classes and the data has {len(class_names)}. "
                "For a subset, first store the names of the whole data set with `pdisco convert --data`."
            )
        return tuple(class_names)


def save_model(model: Model, folder: epath.Path, card: str = "") -> None:
    backbone: Any = model.backbone
    description = {
        "format_version": FORMAT_VERSION,
        "method": model.method,
        "backbone": {"kind": backbone.kind, **dataclasses.asdict(backbone)},
        "head": {name: getattr(model.head, name) for name in model.head.field_names()},
        "preprocessing": {
            "image_size": model.backbone.image_size,
            "framing": model.framing,
            "second_look": model.second_look,
            **dataclasses.asdict(model.normalisation),
        },
        "class_names": model.class_names,
        "parts": {
            "names": model.given_names,
            "merged": model.merged,
            "taught": model.taught_parts,
            "follow_edges": model.follows_edges,
        },
        "trust": {name: x for name, x in vars(model.trust).items() if name != "references"},
        "trained_on": " ".join(sorted(model.trained_on)),
    }
    references = {} if model.trust.references is None else {_REFERENCES: model.trust.references}
    with atomically(folder) as draft:
        write_tensors(draft / WEIGHTS_FILE, model.params | references)
        if card:
            (draft / CARD_FILE).write_bytes(card.encode())
        write_json(draft / CONFIG_FILE, description)


def read_model(folder: epath.Path, method: str | None = None, params: Params | None = None) -> Model:
    """`method` stands in for a stored one that is not bundled, since only the user may choose an import."""
    description = read_versioned(folder / CONFIG_FILE)
    try:
        backbone = _hashable(description["backbone"])
        preprocessing, names = description["preprocessing"], description["class_names"]
        name = description["method"]
        owner = import_method(method) if method and ":" in name else stored_method(name)
        params, parts = params or read_tensors(folder / WEIGHTS_FILE), description.get("parts", {})
        model = Model(
            name,
            family_of(backbone.pop("kind")).SPEC(**backbone),
            owner.head_type(**_hashable(description["head"])),
            {key: x for key, x in params.items() if key != _REFERENCES},
            names and tuple(names),
            Normalisation(tuple(preprocessing["mean"]), tuple(preprocessing["std"])),
            preprocessing.get("framing", "centre"),
            # Before format 3 they lay in the model's folder.
            read_exemplars(folder) or (read_exemplars(folder.parent) if folder.name == MODEL_FOLDER else {}),
            frozenset(description["trained_on"].split()),
            preprocessing.get("second_look", False),
            parts.get("taught", False),
            parts.get("follow_edges", False),
            tuple(parts.get("merged", ())),
            tuple(parts.get("names", ())),
            Trust(**description.get("trust", {}), references=params.get(_REFERENCES)),
        )
        shapes = _checked_shapes(model)
    except UserError:
        raise
    except Exception as error:  # A mistyped number fails wherever the network first uses it.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        raise UserError(
            f"{folder / CONFIG_FILE} describes no model that this release knows ({reason})."
        ) from error
    if {name: x.shape for name, x in model.params.items()} != shapes:
        raise UserError(f"The weights in {folder} do not fit its {CONFIG_FILE}. Restore both from one model.")
    return model


def _checked_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """The shapes of the parameters, once the values that tracing would let pass are checked."""
    head, (mean, std) = model.head, np.array(dataclasses.astuple(model.normalisation), float).reshape(2, 3)
    for owner in (head, model.backbone, model.trust):
        for field in dataclasses.fields(owner):
            kinds = _JSON_TYPES.get(field.type)
            if kinds and field.name != "name" and type(value := getattr(owner, field.name)) not in kinds:
                raise TypeError(f"{field.name} is {value!r}")
    if not (
        getattr(head, "temperature", 1) > 0
        and head.enlargement > 0
        and std.min() > 0
        and np.isfinite(mean).all()
    ):
        raise ValueError("the temperature, the enlargement and std must be above 0")
    if model.class_names and model.classifies and len(model.class_names) != head.num_classes:
        raise ValueError(f"it names {len(model.class_names)} classes, and has {head.num_classes}")
    network = model.network(Compute())
    if len(model.part_names) != network.num_parts or len(model.merged) not in (0, head.num_parts):
        raise ValueError(f"its `parts` are not the {head.num_parts} of its head")
    return network.shapes()


def _hashable(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def is_ours(path: epath.Path) -> bool:
    return path.exists() and isinstance(found := read_json(path), dict) and "format_version" in found


def read_versioned(path: epath.Path) -> dict[str, Any]:
    if not is_ours(path):
        raise UserError(f"{path} is missing or was not written by pdisco_jax. Give another folder.")
    description = read_json(path)
    if description["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {description['format_version']}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade pdisco_jax."
        )
    return description


def fingerprint(params: Params) -> str:
    digest = hashlib.sha256()
    for name in sorted(params):
        digest.update(f"{name}{params[name].shape}".encode())
        digest.update(np.ascontiguousarray(params[name], np.float32).data)
    return digest.hexdigest()

"""One run's settings, which follow its method."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, Self

from ml_collections import ConfigDict

from pdisco_jax.config.registry import METHODS, import_method, name_of
from pdisco_jax.config.settings import SHARED, Setting, check_together, flatten
from pdisco_jax.runtime.errors import UserError


def default_config(method: str | type = "pdiscoformer") -> "Config":
    """A method's own recipe. PDiscoFormer's is that of its 224-pixel data sets."""
    return Config().reset(method)


class Config(ConfigDict):
    """Assigning `method` brings in that method's settings and recipe, and keeps what had been changed."""

    variants: tuple[str, ...] = ()  # those applied so far
    recipe: Mapping[str, Any] = {}  # the settings before the user changed any

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "method" or key not in self:
            super().__setitem__(key, value)
            return
        chosen, variants = self.chosen(), self.variants
        plain = dict(flatten(default_config(self.method).apply(*variants)))
        changed = {key: x for key, x in flatten(self) if plain.get(key) != x}
        self.reset(value).apply(*variants).override(changed)
        self._accept({key: x for key, x in changed.items() if key not in chosen})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # ConfigDict's would lose `variants` and `recipe` in a copy

    def reset(self, method: str | type) -> Self:
        """Returns every setting to the default of `method`."""
        owner = import_method(method)
        ConfigDict.__init__(self, {"method": name_of(owner)}, type_safe=False)
        for key, setting in self.declared().items():
            section, (*path, name) = self, key.split(".")
            for step in path:
                section[step] = section.get(step, ConfigDict(type_safe=False))
                section = section[step]
            section[name] = setting.default
        # The losses of a user's own method count as chosen, so that one with no effect is refused.
        own = {} if self.method in METHODS else vars(owner).get("settings", {})
        recipe = {key: x for key, x in flatten(self) if not (x and key in own and key.startswith("loss."))}
        self.__dict__.update(variants=(), recipe=recipe)
        return self

    def declared(self) -> dict[str, Setting]:
        """The shared settings, with those that the method's classes add, change or remove."""
        settings = dict(SHARED)
        for key, entry in _inherited(self.method, "settings"):
            if entry is None:
                del settings[key]
            elif isinstance(entry, Setting):
                settings[key] = entry
            else:
                known = settings.get(key, Setting(float(entry) if key.startswith("loss.") else entry))
                settings[key] = dataclasses.replace(known, default=known.parse(key, entry))
        return settings

    def known_variants(self) -> dict[str, Mapping[str, Any]]:
        return {name: x for name, x in dict(_inherited(self.method, "variants")).items() if x is not None}

    def apply(self, *variants: str) -> Self:
        """Applies some of the method's variants. `fast` is a recipe, and the others count as choices."""
        known = self.known_variants()
        for name in variants:
            if name not in known:
                raise UserError(f"{self.method} has no variant {name!r}. Choose from {', '.join(known)}.")
            self.adopt(known[name])
            self.count_as_chosen(*known[name] if name != "fast" else ())
            self.__dict__["variants"] = (*self.variants, name)
        return self

    def override(self, values: Mapping[str, Any]) -> Self:
        """Sets dotted keys, from values or from their text."""
        if values.get("method", self.method) != self.method:
            self["method"] = values["method"]
        declared = self.declared()
        for key in [key for key in values if key != "method"]:
            if key not in declared:
                raise UserError(self.why_unknown(key))
            self.update_from_flattened_dict({key: declared[key].parse(key, values[key])})
        return self

    def chosen(self) -> list[str]:
        """The keys that the user has changed from the recipe."""
        return [key for key, value in flatten(self) if self.recipe.get(key) != value]

    def adopt(self, values: Mapping[str, Any]) -> None:
        """Sets dotted keys as part of the recipe, and not as the user's choices."""
        self._accept({key: x for key, x in flatten(self.override(values)) if key in values})

    def count_as_chosen(self, *keys: str) -> None:
        self._accept(dict.fromkeys(keys))

    def changes_from(self, stored: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The old and new value of each setting that differs. One newer than `stored` was at its default."""
        before = {key: setting.default for key, setting in self.declared().items()} | dict(stored)
        return {key: (before[key], value) for key, value in flatten(self) if before[key] != value}

    def free(self) -> set[str]:
        return {key for key, setting in self.declared().items() if setting.free}

    def backbones(self) -> dict[str, str]:
        """The pretrained weights to load, by the last word of their key."""
        values, declared = dict(flatten(self)), self.declared().items()
        return {key.split(".")[-1]: values[key] for key, x in declared if x.is_backbone and values[key]}

    def unused(self) -> dict[str, str]:
        """Why each setting that can change nothing cannot, as far as the other settings decide it."""
        return dict(import_method(self.method).unused_settings(self))

    def refuse_unused(self, reasons: Mapping[str, str]) -> None:
        if key := next((key for key in self.chosen() if key in reasons), None):
            raise UserError(f"{key} can change nothing in this run: {reasons[key]}. Leave it as it was.")

    def check(self) -> Self:
        self.override(dict(flatten(self)))
        self.refuse_unused(self.unused())
        check_together(self)
        import_method(self.method).check(self)
        return self

    def _accept(self, values: Mapping[str, Any]) -> None:
        self.__dict__["recipe"] = {**self.recipe, **values}

    def why_unknown(self, key: str) -> str:
        if owners := [name for name in METHODS if key in default_config(name).declared()]:
            return f"{key} can change nothing in a run of {self.method}: it belongs to {', '.join(owners)}."
        close = difflib.get_close_matches(key, self.declared(), n=1)
        cure = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists the keys."
        return f"Unknown config key {key}. {cure}"


def _inherited(method: str, table: str) -> list[tuple[str, Any]]:
    """The entries of a class attribute, from the method's furthest ancestor down."""
    owners = reversed(import_method(method).__mro__)
    return [entry for owner in owners for entry in vars(owner).get(table, {}).items()]

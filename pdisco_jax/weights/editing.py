"""Names, merges and drops a model's parts."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence

from pdisco_jax.data.annotations.polygons import RESERVED
from pdisco_jax.runtime.errors import UserError, repeated, some_of
from pdisco_jax.weights.model import Model

_LONGEST_NAME = 100


def edited(model: Model, namings: Sequence[str] = (), drops: Sequence[str] = ()) -> Model:
    """`namings` are like "1,4=forewing", and `drops` like "3". Parts that end with one name are merged.

    A merged part's map and contribution are the sums of its members', and a dropped one joins the background.
    """
    groups = [
        (_numbers(model, x), y and _checked(z)) for x, y, z in (text.partition("=") for text in namings)
    ]
    dropped = [number for text in drops for number in _numbers(model, text)]
    if twice := repeated(map(str, [*dropped, *(number for numbers, _ in groups for number in numbers)])):
        raise UserError(f"Part {twice[0]} is given twice. Name or drop each part once.")
    # What tells each part from the others: its name, or else the lowest number that it is merged with.
    keys: dict[int, str | int] = {
        n: x or n for n, x in enumerate(model.given_names or [""] * len(model.part_names), 1)
    }
    for numbers, name in groups:
        keys |= dict.fromkeys(numbers, name or next((keys[n] for n in numbers if keys[n] != n), min(numbers)))
    if not (kept := list(dict.fromkeys(key for number, key in keys.items() if number not in dropped))):
        raise UserError("Every part would be dropped. Keep one at least.")
    numbering = {0: 0} | {n: 0 if n in dropped else kept.index(key) + 1 for n, key in keys.items()}
    merged = tuple(numbering[number] for number in model.merged or keys)
    if merged == tuple(range(1, len(merged) + 1)):
        merged = ()
    elif model.head.parts_per_class:
        raise UserError(
            "Each class of this model has its own prototypes, so they can be named but not merged or dropped."
        )
    return dataclasses.replace(
        model, merged=merged, given_names=tuple(x if isinstance(x, str) else "" for x in kept)
    )


def part_number(names: Sequence[str], text: str) -> int:
    """The part that a user means by its number or its name."""
    spelt = unicodedata.normalize("NFC", text.strip())
    for spellings in (list(map(str, range(1, len(names) + 1))), names):
        if spelt in spellings:
            return spellings.index(spelt) + 1
    if len(close := [n for n, name in enumerate(names, start=1) if name.casefold() == spelt.casefold()]) == 1:
        return close[0]
    raise UserError(
        f"There is no part {text!r}. Give a number from 1 to {len(names)}, or one of {some_of(names)}."
    )


def _numbers(model: Model, text: str) -> list[int]:
    words: Iterable[str] = [text] if text in model.part_names else text.split(",")
    return [part_number(model.part_names, word) for word in words]


def _checked(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if name.lower() in RESERVED or re.fullmatch(r"(part )?\d*", name) or len(name) > _LONGEST_NAME:
        raise UserError(
            f"A part cannot be called {name[:40]!r}. Give a word, and to make it background use --drop."
        )
    return name

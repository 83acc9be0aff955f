"""Names, merges and drops a model's parts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from pdisco_jax.data.annotations.polygons import RESERVED
from pdisco_jax.pipeline.model import PartModel, Parts
from pdisco_jax.runtime.errors import UserError, repeated, some_of

_LONGEST_NAME = 100


def edited(model: PartModel, namings: Sequence[str] = (), drops: Sequence[str] = ()) -> PartModel:
    """`namings` are like "1,4=forewing", and `drops` like "3". Parts that end with one name are merged.

    A merged part's map and contribution are the sums of its members', and a dropped one joins the background.
    """
    groups = []
    for naming in namings:
        listed, equals, name = naming.partition("=")
        groups.append((_numbers(model, listed), _checked(name) if equals else ""))
    dropped = [number for text in drops for number in _numbers(model, text)]
    if twice := repeated(map(str, [*dropped, *(number for numbers, _ in groups for number in numbers)])):
        raise UserError(f"Part {twice[0]} is given twice. Name or drop each part once.")
    # What tells each part from the others: its name, or else the lowest number that it is merged with.
    given_names = model.parts.names or [""] * model.num_parts
    keys: dict[int, str | int] = {number: name or number for number, name in enumerate(given_names, start=1)}
    for numbers, name in groups:
        keys |= dict.fromkeys(numbers, name or next((keys[n] for n in numbers if keys[n] != n), min(numbers)))
    if not (kept := list(dict.fromkeys(key for number, key in keys.items() if number not in dropped))):
        raise UserError("Every part would be dropped. Keep one at least.")
    numbering = {0: 0} | {n: 0 if n in dropped else kept.index(key) + 1 for n, key in keys.items()}
    merged = tuple(numbering[number] for number in model.parts.merged or keys)
    if merged == tuple(range(1, len(merged) + 1)):
        merged = ()
    elif model.network.head.parts_per_class:
        raise UserError(
            "Each class of this model has its own prototypes, so they can be named but not merged or dropped."
        )
    names = tuple(key if isinstance(key, str) else "" for key in kept)
    return model.replace(parts=Parts(names, merged))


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


def _numbers(model: PartModel, text: str) -> list[int]:
    words: Iterable[str] = [text] if text in model.part_names else text.split(",")
    return [part_number(model.part_names, word) for word in words]


def _checked(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if name.lower() in RESERVED or re.fullmatch(r"(part )?\d*", name) or len(name) > _LONGEST_NAME:
        raise UserError(
            f"A part cannot be called {name[:40]!r}. Give a word, and to make it background use --drop."
        )
    return name

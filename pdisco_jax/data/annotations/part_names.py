"""Parts' names and numbers, and how masks that were drawn for one model fit the parts of another."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pdisco_jax.runtime.errors import UserError, some_of


class KnownParts(NamedTuple):
    """A model's parts.

    Attributes:
      names: in the order of their numbers.
      merged: for each of its head's parts, the part that it belongs to, from 1, or 0 if it was dropped.
      are_taught: whether teaching made the head. It keeps the numbers of the model that it started from.
    """

    names: tuple[str, ...] = ()
    merged: tuple[int, ...] = ()
    are_taught: bool = False


def default_name(number: int) -> str:
    return f"part {number}"


def default_number(name: str) -> int | None:
    """The number in a name like "part 3", which a part has until it is given one."""
    match = re.fullmatch(r"part ([1-9]\d{0,2})", name)
    return int(match[1]) if match else None


def renumbering(drawn_for: KnownParts, model: KnownParts, origin: str) -> list[int]:
    """Follows `pdisco edit` from the model that some masks were drawn for to the model that learns from them.

    Args:
      drawn_for: the parts of the masks. `merged` is empty if their file does not say.
      model: the parts of the model.
      origin: the masks' source, for the error.

    Returns:
      For each of the masks' parts, its number in the model, or 0 if it has been dropped.
    """
    count = len(drawn_for.names)
    unedited = tuple(range(1, count + 1))
    have_same_names = drawn_for.names == model.names[:count]
    if have_same_names and (model.are_taught or (count == len(model.names) and not drawn_for.merged)):
        return list(unedited)

    before = drawn_for.merged or unedited
    if len(before) == len(model.merged):  # The same head, so each part is followed through the head's.
        targets = [{new for old, new in zip(before, model.merged, strict=True) if old == n} for n in unedited]
        if all(len(target) == 1 for target in targets):
            numbers = [target.pop() for target in targets]
            if not _contradict(drawn_for.names, numbers, model.names):
                return numbers
    raise UserError(
        f"The masks in {origin} are of other parts ({some_of(drawn_for.names, 3)}) than the model to "
        f"start from has ({some_of(model.names, 3)}). Predict with that model, and correct its masks."
    )


def with_added_parts(
    numbers: Sequence[int], added: Sequence[str], model_names: Sequence[str]
) -> tuple[list[int], tuple[str, ...]]:
    """Numbers the parts that a user added to some masks. An earlier round may have taught them already.

    Args:
      numbers: from `renumbering`.
      added: the added parts' names, in order.
      model_names: of the model that learns from the masks.

    Returns:
      The numbers of all the masks' parts, and the names of all the model's, with any new ones last.
    """
    all_numbers, names = list(numbers), list(model_names)
    for name in added:
        number = default_number(name)
        if number is None and name in names:
            all_numbers.append(names.index(name) + 1)
        elif number and number <= len(model_names) and number not in all_numbers:
            all_numbers.append(number)
        else:
            names.append(default_name(len(names) + 1) if number else name)
            all_numbers.append(len(names))
    return all_numbers, tuple(names)


def _contradict(names: Sequence[str], numbers: Sequence[int], model_names: Sequence[str]) -> bool:
    """Whether the model has one of these given names under another number."""
    return any(
        name in model_names and not default_number(name) and model_names.index(name) + 1 != number
        for name, number in zip(names, numbers, strict=True)
    )

"""Options that several commands share."""

from collections.abc import Sequence

from pdisco_jax.errors import UserError

CONFIG_HELP = "a .py file or a bundled name, with variants after a colon: cub, cub:frozen, configs/demo.py"
OVERRIDES_HELP = "Any setting can be given as --config.KEY=VALUE, such as --config.model.num_parts=16."


def take_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separates each `--config.KEY=VALUE` or `--config.KEY VALUE` from the other arguments."""
    overrides, rest, words = {}, [], iter(argv)
    for word in words:
        if not word.startswith("--config."):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix("--config.").partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} has no value. Write {word}=VALUE.")
        overrides[key] = value
    return overrides, rest

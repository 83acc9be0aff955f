"""Options that several commands share."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pdisco_jax.config import CHOICES
from pdisco_jax.errors import UserError

CONFIG_HELP = "a .py file or a bundled name, with variants after a colon: cub, cub:frozen, configs/demo.py"
MODEL_HELP = "a run, a model folder, a PyTorch checkpoint or a Hugging Face id"
SCORING_OPTIONS = ("split", "framing", "num_devices", "precision", "attention")
OVERRIDES_HELP = "Any setting can be given as --config.KEY=VALUE, such as --config.model.num_parts=16."


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def count(text: str) -> int:
    if not whole_number(text):
        raise argparse.ArgumentTypeError("it must be above 0")
    return int(text)


def add_compute_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=CHOICES["model.precision"], default="auto")
    parser.add_argument("--attention", choices=CHOICES["model.attention"], default="auto")


def add_host_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each of them.")
    group.add_argument(
        "--distributed", action="store_true", help="find the others on a TPU pod or under Slurm"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: the address of process 0")
    group.add_argument("--num-processes", type=count)
    group.add_argument("--process-id", type=whole_number)


def join_hosts(args: argparse.Namespace) -> bool:
    """Returns whether this process is the one that speaks."""
    from pdisco_jax import hosts

    place = args.coordinator, args.num_processes, args.process_id
    if args.distributed or place != (None,) * 3:
        hosts.join(*place)
    if not hosts.is_leader():
        logging.getLogger("pdisco_jax").setLevel(logging.ERROR)
    return hosts.is_leader()


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-devices", type=whole_number, default=0, help="(default: all)")
    add_compute_options(parser)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", required=True, help="a folder, or cub, flowers or creatures")
    parser.add_argument(
        "--split", choices=("test", "validation", "train"), help="(default: test, or else validation)"
    )
    parser.add_argument(
        "--framing",
        choices=CHOICES["data.framing"],
        help="the centre square or the object's box (default: the model's own)",
    )
    add_device_options(parser)


def as_table(*columns: Mapping[str, Any]) -> str:
    def cell(value: Any) -> str:
        return f"{value:>11.2f}" if isinstance(value, float) else f"{value:>11}"

    return "\n".join(f"{name:<18}" + "".join(cell(scores[name]) for scores in columns) for name in columns[0])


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

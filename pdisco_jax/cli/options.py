"""Options that several commands share."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pdisco_jax.config.settings import SHARED
from pdisco_jax.runtime.errors import UserError

CONFIG_HELP = "a .py file or a bundled name, with variants after a colon: cub, cub:frozen, configs/demo.py"
MODEL_HELP = "a run, a model folder, a PyTorch checkpoint or a Hugging Face id"
MASKS_HELP = "a folder of PNG masks, a COCO file, or a folder of LabelMe files"
SCORING_OPTIONS = ("split", "framing", "num_devices", "precision", "attention", "method")
OVERRIDES_HELP = "Any setting can be given as --config.KEY=VALUE, such as --config.model.num_parts=16."


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def count(text: str) -> int:
    if not whole_number(text):
        raise argparse.ArgumentTypeError("it must be above 0")
    return int(text)


def add_model_argument(
    parser: argparse.ArgumentParser, name: str = "model", note: str = "", **more: Any
) -> None:
    parser.add_argument(name, metavar="MODEL", help=MODEL_HELP + note, **more)
    parser.add_argument("--method", metavar="MODULE:CLASS", help="the class of a model of your own method")


def add_compute_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=SHARED["model.precision"].choices, default="auto")
    parser.add_argument("--attention", choices=SHARED["model.attention"].choices, default="auto")


def add_host_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each of them.")
    group.add_argument("--distributed", action="store_true", help="find the others on a TPU pod or Slurm")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: the address of process 0")
    group.add_argument("--num-processes", type=count)
    group.add_argument("--process-id", type=whole_number)


def join_hosts(args: argparse.Namespace) -> bool:
    """Returns whether this process is the one that speaks."""
    from pdisco_jax.runtime import hosts

    place = args.coordinator, args.num_processes, args.process_id
    if args.distributed or place != (None,) * 3:
        hosts.join(*place)
    if not hosts.is_leader():
        logging.getLogger("pdisco_jax").setLevel(logging.ERROR)
    return hosts.is_leader()


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-devices", type=whole_number, default=0, help="(default: all)")
    add_compute_options(parser)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your own folder")
    text = f"true masks to score: {MASKS_HELP}. Repeat it for each split"
    group.add_argument("--masks", action="append", default=[], help=text)
    text = "a CSV, TSV or .xlsx table of file names and classes. Repeat it for each split"
    group.add_argument("--labels", metavar="TABLE", action="append", default=[], help=text)
    group.add_argument(
        "--label-column", metavar="HEADING", default="", help="the classes' column, if in doubt"
    )
    add_photo_column_option(group)
    text = "what the folders are, if in doubt: classes, unlabelled, or train=FOLDER,test=FOLDER"
    group.add_argument("--layout", default="", help=text)
    text = "count only identical files as copies, and not near copies"
    group.add_argument("--exact-copies", action="store_true", help=text)


def add_photo_column_option(parser: argparse._ActionsContainer) -> None:
    text = "the table's column of photos, if in doubt"
    parser.add_argument("--photo-column", metavar="HEADING", default="", help=text)


def open_data(args: argparse.Namespace) -> Any:
    from pdisco_jax import dataset

    reading = {"label_column": args.label_column, "layout": args.layout, "near_copies": not args.exact_copies}
    return dataset(args.data, args.labels, args.masks, photo_column=args.photo_column, **reading)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", required=True, help="a folder, or cub, flowers or creatures")
    add_data_options(parser)
    splits, framings = ("test", "validation", "train"), SHARED["data.framing"].choices
    parser.add_argument("--split", choices=splits, help="(default: test, or else validation)")
    parser.add_argument("--framing", choices=framings, help="the centre square or the object's box")
    add_device_options(parser)


def as_table(*columns: Mapping[str, Any]) -> str:
    from tabulate import tabulate

    rows = [[name, *(scores[name] for scores in columns)] for name in columns[0]]
    texts = [[f"{x:.2f}" if isinstance(x, float) else x for x in row] for row in rows]
    return tabulate(texts, tablefmt="plain", stralign="right", disable_numparse=True, colalign=["left"])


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

"""Convert a checkpoint from PyTorch, or to it."""

import argparse
import logging

from pdisco_jax.cli import options

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, "source", "; or a backbone alone")
    parser.add_argument("destination", metavar="DEST", help="a new folder, or for PyTorch's layouts a file")
    forms = "jax (the default); torch: the authors' layout; backbone: timm's, without the head"
    parser.add_argument("--to", choices=("jax", "torch", "backbone"), default="jax", help=forms)
    named = parser.add_mutually_exclusive_group()
    named.add_argument("--class-names", metavar="FILE", help="the classes in the model's order, one a line")
    named.add_argument("--data", metavar="DIR", help="the data it was trained on, to store the class names")
    parser.add_argument("--image-size", type=options.count, metavar="PIXELS", help="(default: the model's)")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.data.sources import open_dataset
    from pdisco_jax.runtime.files import as_path, decoded
    from pdisco_jax.weights.convert import convert

    names = open_dataset(args.data).class_names if args.data else None
    if args.class_names:
        names = tuple(
            filter(None, map(str.strip, decoded(as_path(args.class_names).read_bytes()).splitlines()))
        )
    convert(args.source, args.destination, args.to, names, args.image_size, args.method)
    if names and args.data:
        log.warning(
            "Assuming that the model numbers its classes as the data does: %s, ...", ", ".join(names[:3])
        )
    print(args.destination)

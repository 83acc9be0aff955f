"""Convert a checkpoint from PyTorch, or to it."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"{options.MODEL_HELP}; or a backbone alone")
    parser.add_argument(
        "destination", metavar="DEST", help="a new folder; with --to torch, also a .pt or .safetensors file"
    )
    parser.add_argument("--to", choices=("jax", "torch"), default="jax", help="(default: jax)")
    parser.add_argument("--data", metavar="DIR", help="the data it was trained on, to store the class names")
    parser.add_argument(
        "--image-size", type=options.count, metavar="PIXELS", help="(default: the model's own)"
    )


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.data.sources import open_dataset
    from pdisco_jax.weights.convert import convert

    names = open_dataset(args.data).class_names if args.data else None
    convert(
        args.source,
        args.destination,
        to_torch=args.to == "torch",
        class_names=names,
        image_size=args.image_size,
    )
    print(args.destination)

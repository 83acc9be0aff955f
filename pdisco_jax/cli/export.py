"""Write a model as StableHLO, which runs on CPU, CUDA and TPU without this package."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("destination", metavar="DEST", help="a new file; the class names go in DEST.json")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.files import as_path
    from pdisco_jax.prediction.export import export
    from pdisco_jax.weights.loading import load_model

    export(load_model(args.model), as_path(args.destination), args.precision)
    print(args.destination)

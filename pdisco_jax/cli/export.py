"""Write a model as ONNX or as StableHLO, which run without this package."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument(
        "destination", metavar="DEST", help="a new .onnx file; any other name gets StableHLO, and DEST.json"
    )
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.inference.export import export
    from pdisco_jax.runtime.files import as_path
    from pdisco_jax.weights.loading import load_model

    export(load_model(args.model, args.method), as_path(args.destination), args.precision)
    print(args.destination)

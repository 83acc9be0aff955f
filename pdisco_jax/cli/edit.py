"""Name, merge and drop parts, into a new model."""

import argparse

from pdisco_jax import UserError
from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("destination", metavar="DEST", help="a new folder")
    naming = "name a part, as in 2=body, or merge several, as in 1,4=forewing"
    parser.add_argument("--name", metavar="PARTS=NAME", action="append", default=[], help=naming)
    parser.add_argument("--drop", metavar="PARTS", action="append", default=[], help="make them background")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.runtime.files import as_path, refuse_existing
    from pdisco_jax.weights.card import model_card
    from pdisco_jax.weights.editing import edited
    from pdisco_jax.weights.loading import load_model
    from pdisco_jax.weights.model import save_model

    if not (args.name or args.drop):
        raise UserError("There is nothing to change. Give --name or --drop.")
    refuse_existing(destination := as_path(args.destination))
    model = edited(load_model(args.model, args.method), args.name, args.drop)
    save_model(model, destination, model_card(model))
    for number, name in enumerate(model.part_names, start=1):
        print(number, name)

"""Write a model's scores, parts and mistakes as one HTML file."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_scoring_arguments(parser)
    parser.add_argument("--out", metavar="FILE.html", default="report.html", help="(default: report.html)")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.scoring import evaluate

    chosen = {name: getattr(args, name) for name in options.SCORING_OPTIONS}
    evaluate(args.model, args.data, report=args.out, **chosen)
    print(args.out)

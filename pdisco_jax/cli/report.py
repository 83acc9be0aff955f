"""Write a model's scores, parts and mistakes as one HTML file."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, "models", "; several are set side by side", nargs="+")
    options.add_scoring_arguments(parser)
    parser.add_argument("--out", metavar="FILE.html", default="report.html", help="(default: report.html)")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.workflows.evaluate import report

    chosen = {name: getattr(args, name) for name in options.SCORING_OPTIONS}
    report(args.models, options.open_data(args), args.out, **chosen)
    print(args.out)

"""Write a model's scores, parts and mistakes as one HTML file."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="+", help=f"{options.MODEL_HELP}; several are set side by side"
    )
    options.add_scoring_arguments(parser)
    parser.add_argument("--out", metavar="FILE.html", default="report.html", help="(default: report.html)")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.scoring import report

    chosen = {name: getattr(args, name) for name in options.SCORING_OPTIONS}
    report(args.models, args.data, args.out, **chosen)
    print(args.out)

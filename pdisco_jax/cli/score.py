"""Score masks from any tool against true ones."""

import argparse
import json

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("found", metavar="FOUND", help=f"{options.MASKS_HELP}; or the --out of `predict`")
    parser.add_argument("truth", metavar="TRUTH", nargs="+", help=options.MASKS_HELP)
    parser.add_argument("--background", type=options.whole_number, help="its value in FOUND (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.workflows.score import score_files

    scores = score_files(args.found, args.truth, args.background)
    print(json.dumps(scores) if args.json else options.as_table(scores))

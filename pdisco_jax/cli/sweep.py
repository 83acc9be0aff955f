"""Train a grid of methods, K and seeds, and write its tables."""

import argparse

from pdisco_jax.cli import options
from pdisco_jax.runtime.errors import UserError, some_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grid", metavar="GRID", help="a .toml file or a bundled name: pdiscoformer_table1")
    folders = "a data set's folder; give it once for each, by name if the grid has several"
    parser.add_argument("--data", metavar="[NAME=]DIR", action="append", default=[], help=folders)
    parser.add_argument("--out", metavar="DIR", help="for the runs and the tables (default: runs/GRID)")
    parser.add_argument("--seeds", metavar="0,1,2", type=_seeds, help="(default: the grid's)")
    parser.add_argument("--rows", metavar="A,B", type=_names, default=[], help="train only these rows")
    parser.add_argument("--datasets", metavar="A,B", type=_names, default=[], help="train only on these")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="list the runs and their states; train nothing")
    instead.add_argument("--tables", action="store_true", help="rewrite the tables; train nothing")
    parser.set_defaults(config=None)  # which marks a command that takes overrides
    parser.epilog = f"{options.OVERRIDES_HELP} It applies to every run that can use it."


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.workflows.sweep.grid import load_grid
    from pdisco_jax.workflows.sweep.plan import select
    from pdisco_jax.workflows.sweep.sweep import Sweep, listing

    grid = load_grid(args.grid)
    grid.seeds = args.seeds or grid.seeds
    sweep = Sweep(grid, args.out or f"runs/{grid.path.stem}", args.data, args.overrides)
    chosen = select(sweep.runs, args.datasets, args.rows)
    if args.list:
        print(listing(chosen))
        return
    failed = [] if args.tables else sweep.train(chosen)
    print(sweep.tabulate(), end="")
    if failed:
        names = some_of(run.name for run in failed)
        raise UserError(f"{len(failed)} of {len(chosen)} runs failed: {names}. Logs are in {sweep.out}.")


def _names(text: str) -> list[str]:
    return text.split(",")


def _seeds(text: str) -> list[int]:
    return list(map(options.whole_number, _names(text)))

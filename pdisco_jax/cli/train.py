"""Train a model, or resume a run."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help=options.CONFIG_HELP)
    parser.add_argument("--data", metavar="DIR", help="the data set's folder; short for --config.data.dir")
    parser.add_argument(
        "--workdir", metavar="DIR", help="the run's folder (default: runs/CONFIG_kK_seedSEED)"
    )
    parser.epilog = options.OVERRIDES_HELP


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.config_files import default_workdir, load_config

    config = load_config(args.config, args.overrides | ({"data.dir": args.data} if args.data else {}))

    from pdisco_jax.run import train_and_evaluate

    scores = train_and_evaluate(config, args.workdir or default_workdir(args.config, config))
    print(options.as_table(scores))

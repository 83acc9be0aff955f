"""Train a model, or resume a run."""

import argparse

from pdisco_jax.cli import options

_PARTS = "model.num_parts"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help=options.CONFIG_HELP)
    parser.add_argument("--data", metavar="DIR", help="the data set's folder; short for --config.data.dir")
    parser.add_argument(
        "--workdir", metavar="DIR", help="the run's folder (default: runs/CONFIG_kK_seedSEED)"
    )
    options.add_host_options(parser)
    parser.epilog = f"{options.OVERRIDES_HELP} Several values of that one, such as 4,8,16, are compared."


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.config_files import default_workdir, load_config

    overrides = args.overrides | ({"data.dir": args.data} if args.data else {})
    each = [{_PARTS: k} for k in overrides[_PARTS].split(",")] if _PARTS in overrides else [{}]
    configs = [load_config(args.config, overrides | parts) for parts in each]
    workdir = args.workdir or default_workdir(args.config, *configs)

    speaks = options.join_hosts(args)
    from pdisco_jax.comparison import train_and_compare
    from pdisco_jax.run import train_and_evaluate

    results = (
        train_and_compare(configs, workdir) if configs[1:] else [train_and_evaluate(configs[0], workdir)]
    )
    if speaks:
        print(options.as_table(*results))

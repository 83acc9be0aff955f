"""Fetch a config's data and weights, for a machine that will be offline."""

import argparse
import logging

from pdisco_jax.cli import options

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=options.CONFIG_HELP)
    parser.epilog = options.OVERRIDES_HELP


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.config.files import get_config
    from pdisco_jax.data import sources
    from pdisco_jax.data.benchmarks import downloads
    from pdisco_jax.weights.loading import split_choice
    from pdisco_jax.weights.tensors import locate

    config = get_config(args.config, args.overrides)
    for source in config.backbones().values():
        print(locate(split_choice(source)[0]))
    if config.data.dir:
        sources.open_dataset(config.data.dir)  # fetches what the folder lacks, such as a split list
        return
    if config.data.name in downloads.DOWNLOADS:
        print(downloads.fetch(config.data.name))
    if config.data.name not in sources.NEED_NO_FOLDER:
        log.info("This config's images cannot be downloaded. docs/datasets.md says where to get them.")

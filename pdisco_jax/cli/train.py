"""Train a model, or resume a run."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help=options.CONFIG_HELP)
    parser.add_argument("--data", metavar="DIR", help="the data set's folder; short for --config.data.dir")
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder (default: runs/CONFIG_kK_seedN)")
    parser.add_argument("--from", dest="init_from", metavar="MODEL", help="a trained model to fine-tune")
    text = f"a few photos' masks to learn the object or its parts from: {options.MASKS_HELP}"
    parser.add_argument("--teach", metavar="MASKS", action="append", default=[], help=text)
    options.add_data_options(parser)
    options.add_host_options(parser)
    parser.epilog = f"{options.OVERRIDES_HELP} Several values of that one, such as 4,8,16, are compared."


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.config.files import default_workdir, each_num_parts, get_config

    flags = {
        "data.dir": args.data,
        "data.masks": "\n".join(args.masks),
        "data.teach": "\n".join(args.teach),
        "data.labels": "\n".join(args.labels),
        "data.label_column": args.label_column,
        "data.photo_column": args.photo_column,
        "data.layout": args.layout,
        "data.near_copies": "false" * args.exact_copies,
        "model.init_from": args.init_from,
    }
    overrides = args.overrides | {key: value for key, value in flags.items() if value}
    configs = [get_config(args.config, one) for one in each_num_parts(overrides)]

    speaks = options.join_hosts(args)
    from pdisco_jax import train
    from pdisco_jax.data.annotations.taught_masks import digest_of
    from pdisco_jax.runtime.files import as_path, read_json
    from pdisco_jax.weights.formats import METRICS_FILE
    from pdisco_jax.workflows.compare import train_and_compare

    taught = "" if args.workdir or not args.teach else digest_of(args.teach)[:6]
    workdir = args.workdir or default_workdir(args.config, *configs, taught=taught)
    if configs[1:]:
        print(options.as_table(*train_and_compare(configs, workdir)))
        return
    train(configs[0], workdir)
    if speaks:
        print(options.as_table(read_json(as_path(workdir) / METRICS_FILE)))

"""Score a model with every metric that the data's annotations allow."""

import argparse
import json

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    options.add_scoring_arguments(parser)
    published = "published adds the authors' test-time noise and scores parts on unnormalised pixels"
    parser.add_argument("--protocol", choices=("default", "published"), default="default", help=published)
    parser.add_argument("--seed", type=options.whole_number, default=0, help="of the noise that scores add")
    parser.add_argument("--enlargement", type=options.count, help="of the part logits (default: the model's)")
    parser.add_argument("--batch-size", type=options.count, help="the scores do not depend on it")
    options.add_host_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")


def run(args: argparse.Namespace) -> None:
    speaks = options.join_hosts(args)
    from pdisco_jax import evaluate

    names = (*options.SCORING_OPTIONS, "protocol", "seed", "enlargement", "batch_size")
    data = options.open_data(args)
    scores = evaluate(args.model, data, **{name: getattr(args, name) for name in names})
    if speaks:
        print(json.dumps(scores) if args.json else options.as_table(scores))

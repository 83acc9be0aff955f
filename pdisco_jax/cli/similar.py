"""Rank photos by how like one photo they are, in one part or as a whole."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("photo", metavar="PHOTO")
    parser.add_argument(
        "--among", metavar="PATH", nargs="+", required=True, help="photos, or folders of them"
    )
    parser.add_argument("--part", help="its name or number (default: the whole object)")
    parser.add_argument("--top", type=options.count, default=11, help="how many to print and to picture")
    parser.add_argument(
        "--out", metavar="DIR", default=".", help="for similar.csv and similar.jpg (default: .)"
    )
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> None:
    from pdisco_jax import load
    from pdisco_jax.runtime.escaping import valid_unicode
    from pdisco_jax.runtime.files import as_path
    from pdisco_jax.workflows.predict import find_photos, refuse_unread
    from pdisco_jax.workflows.similar import write_similar

    photos = list(find_photos(args.among))
    model = load(args.model, args.precision, args.attention, args.num_devices, args.method)
    ranked, unread = write_similar(model, as_path(args.photo), photos, args.part, args.top, as_path(args.out))
    for rank, (similarity, path) in enumerate(ranked[: args.top], start=1):
        print(f"{rank:>4}  {similarity:.3f}  {valid_unicode(str(path))}")
    refuse_unread(unread, len(photos))

"""Label photos and find their parts."""

import argparse

from pdisco_jax import UserError
from pdisco_jax.cli import options
from pdisco_jax.runtime.errors import some_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a photo, or a folder to search for them")
    parser.add_argument("--out", metavar="DIR", required=True, help="for predictions.csv, overlays and masks")
    parser.add_argument("--table-only", action="store_true", help="write no overlays and no masks")
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> None:
    from pdisco_jax import load
    from pdisco_jax.runtime.files import as_path
    from pdisco_jax.workflows.predict import TABLE_FILE, find_photos, predict_files

    photos, out = find_photos(args.paths), as_path(args.out)
    model = load(args.model, args.precision, args.attention, args.num_devices, args.method)
    unread = predict_files(model, photos, out, pictures=not args.table_only)
    print(out / TABLE_FILE)
    if names := some_of(map(str, unread), 3):
        raise UserError(f"{len(unread)} of {len(photos)} photos could not be read: {names}.")

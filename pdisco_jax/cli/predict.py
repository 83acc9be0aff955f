"""Label photos and find their parts."""

import argparse

from pdisco_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a photo, or a folder to search for them")
    parser.add_argument("--out", metavar="DIR", required=True, help="for predictions.csv, overlays and masks")
    parser.add_argument("--table-only", action="store_true", help="write no overlays, masks or COCO file")
    lent = "a table of file names, whose other columns are carried into predictions.csv"
    parser.add_argument("--labels", metavar="TABLE", action="append", default=[], help=lent)
    options.add_photo_column_option(parser)
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> None:
    from pdisco_jax.inference.predictor import load
    from pdisco_jax.runtime.files import as_path
    from pdisco_jax.workflows.predict import TABLE_FILE, find_photos, predict_files, refuse_unread

    photos, out = find_photos(args.paths), as_path(args.out)
    model = load(args.model, args.precision, args.attention, args.num_devices, args.method)
    unread = predict_files(model, photos, out, not args.table_only, args.labels, args.photo_column)
    print(out / TABLE_FILE)
    refuse_unread(unread, len(photos))

"""Measure training and inference speed. It needs no data and no network."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from pdisco_jax.cli import options

_CASES = ("train", "prototypes", "inference", "pipeline", "reading", "epoch")
_HEADINGS = "case,ViT,pixels,devices,batch,images/s,spread ±,compile s,memory GB,of peak"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    whole = "instead, time the fast recipe, evaluate and predict on this many drawn photos"
    parser.add_argument("--commands", type=options.count, metavar="PHOTOS", help=whole)
    parser.add_argument("--keep", metavar="DIR", help="a new folder for those photos and outputs")
    parser.add_argument("--backbones", nargs="+", choices=("small", "base", "large", "giant"))
    parser.add_argument("--image-sizes", nargs="+", type=options.count, metavar="PIXELS")
    parser.add_argument("--num-devices", nargs="+", type=options.whole_number, help="(default: 1 and all)")
    parser.add_argument("--batch-size", type=options.count, help="training images on each device")
    parser.add_argument("--accumulation-steps", type=options.count, default=1)
    parser.add_argument("--remat", action="store_true", help="recompute each block in the backward pass")
    options.add_compute_options(parser)
    parser.add_argument("--seconds", type=options.whole_number, default=5, help="for each measurement")
    parser.add_argument("--repeats", type=options.count, default=5, help="that share those seconds")
    parser.add_argument("--trace", metavar="DIR", help="write a profiler trace, for XProf or Perfetto")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")


def run(args: argparse.Namespace) -> None:
    if args.commands:
        _run_commands(args)
        return
    import jax

    from pdisco_jax.workflows.benchmark.suite import describe_machine, run_suite
    from pdisco_jax.workflows.benchmark.timing import Clock

    settings = {f"model.{name}": getattr(args, name) for name in ("precision", "attention")}
    settings |= {f"train.{name}": getattr(args, name) for name in ("accumulation_steps", "remat")}
    grid = (args.cases, args.backbones, args.image_sizes, args.num_devices, args.batch_size)
    tracing = jax.profiler.trace(args.trace, create_perfetto_trace=True)
    with tracing if args.trace else contextlib.nullcontext():
        rows = list(run_suite(Clock(args.seconds, args.repeats), *grid, settings))
    machine = describe_machine()
    print(json.dumps(machine | {"results": rows}) if args.json else _table(rows, machine))


def _run_commands(args: argparse.Namespace) -> None:
    from tabulate import tabulate

    from pdisco_jax.backbones.vit import SIZES
    from pdisco_jax.runtime.files import as_path, refuse_existing
    from pdisco_jax.workflows.benchmark.commands import time_commands

    spec = SIZES[(args.backbones or ["small"])[0]]
    spec = spec.replace(grid=spec.grid_for((args.image_sizes or [224])[0]))
    flags = [f"--{name}={getattr(args, name)}" for name in ("precision", "attention")]
    refuse_existing(*[as_path(args.keep)] if args.keep else [])
    with tempfile.TemporaryDirectory() as folder:
        rows = list(time_commands(Path(args.keep or folder), spec, args.commands, flags))
    print(json.dumps({"results": rows}) if args.json else tabulate(rows, "keys", "plain", ".1f"))


def _table(rows: list[dict[str, Any]], machine: dict[str, Any]) -> str:
    from tabulate import tabulate

    def cells(row: dict[str, Any]) -> list[Any]:
        speed, gigabytes = row["images_per_second"], row.get("peak_bytes", 0) / 1e9 or None
        spread = (row["fastest"] - row["slowest"]) / speed / 2
        setup = [row[name] for name in ("case", "backbone", "image_size", "devices", "batch_size")]
        costs = row.get("compile_seconds"), gigabytes, row.get("share_of_product_rate")
        return [*setup, speed, spread, *costs]

    formats = [""] * 5 + [".2f", ".0%", ".1f", ".2f", ".0%"]
    table = tabulate(map(cells, rows), _HEADINGS.split(","), "plain", formats, missingval="-")
    rates = {row["precision"]: row["product_flops"] / 1e12 for row in rows if "product_flops" in row}
    peaks = [f"Peak: one device's {name} matmul, at {rate:.2f} TFLOP/s." for name, rate in rates.items()]
    return "\n".join([table, "", "{device}, {cpu_cores} CPU cores, jax {jax}.".format(**machine), *peaks])

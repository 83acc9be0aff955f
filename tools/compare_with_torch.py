"""Measures this package beside PyTorch in one run, on one device, and prints the ratios.

    python tools/compare_with_torch.py [--torch-python PATH]

Each measurement has its own process, since neither framework gives a GPU's memory back.
With no options, a GPU measures ViT-B at 518 pixels and a CPU measures ViT-S at 224.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from pdisco_jax.runtime.hardware import accelerator_extra

PEER = Path(__file__).with_name("torch_peer.py")
# The epoch has no peer. It is set beside our own step and input pipeline, from the same process.
CASES = {
    "train": ["train"],
    "prototypes": ["prototypes"],
    "inference": ["inference"],
    "epoch": ["train", "pipeline", "reading", "epoch"],
}
PEER_MODES = {"eager": "PyTorch, float32 eager", "compiled": "PyTorch, compiled"}


def run(*words: object) -> tuple[Any, int]:
    """A command's JSON output, and the most memory that its process held."""
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {' '.join(map(str, words))} failed.")
    return json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compare(args: argparse.Namespace) -> list[dict[str, Any]]:
    run(args.torch_python, PEER, "check")
    timing = ("--seconds", args.seconds, "--repeats", args.repeats)
    ours = [sys.executable, "-m", "pdisco_jax", "benchmark", "--json", "--num-devices", 1, *timing]
    ours += ["--backbones", args.backbone, "--image-sizes", args.image_size, "--batch-size", args.batch_size]
    ours += ["--accumulation-steps", args.accumulation_steps]
    peer = [args.torch_python, PEER, "--backbone", args.backbone, "--image-size", args.image_size, *timing]

    rows = []
    for cases in map(CASES.get, args.cases):
        report, memory = run(*ours, "--cases", *cases)
        for row in report["results"]:
            rows.append(row | {"program": "pdisco_jax", "process_bytes": memory})
            for mode in args.modes if len(cases) == 1 else ():
                theirs, held = run(*peer, row["case"], "--mode", mode, "--batch-size", row["batch_size"])
                ratio = row["images_per_second"] / theirs["images_per_second"]
                labels = {"program": PEER_MODES[mode], "case": row["case"], "batch_size": row["batch_size"]}
                rows.append(theirs | labels | {"process_bytes": held, "our_speed_over_this": ratio})
    return rows


def compare_commands(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Whole commands with warm caches, beside `torch_jobs.py` and `onnx_job.py` on the same files."""
    model, rows = ("--backbone", args.backbone, "--image-size", args.image_size), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "commands")
        ours = [sys.executable, "-m", "pdisco_jax", "benchmark", "--json", "--commands", args.commands]
        report, _ = run(
            *ours, "--backbones", args.backbone, "--image-sizes", args.image_size, "--keep", folder
        )
        photos, torch_jobs = folder / "photos/test", (args.torch_python, PEER.with_name("torch_jobs.py"))
        peers = [
            (job, PEER_MODES["compiled"], [*torch_jobs, job, photos, folder / "torch", *model])
            for job in ("evaluate", "predict")
        ]
        if importlib.util.find_spec("jax2onnx"):
            file = folder / "model.onnx"
            export = [sys.executable, "-m", "pdisco_jax", "export", folder / "cold/train", file]
            subprocess.run(export, stdout=subprocess.DEVNULL, check=True)
            words = [sys.executable, PEER.with_name("onnx_job.py"), file, photos, folder / "onnx"]
            peers.append(("predict", "ONNX Runtime", words))
        for row in report["results"]:
            rows.append(own := row | {"case": row["command"], "program": "pdisco_jax"})
            rows += [timed(own, program, words) for job, program, words in peers if job == row["command"]]
    return rows


def timed(ours: dict[str, Any], program: str, words: list[Any]) -> dict[str, Any]:
    """A peer's row for the job of our row."""
    row = {"case": ours["case"], "photos": ours["photos"], "program": program}
    for state in ("cold_seconds", "warm_seconds"):
        start = time.perf_counter()
        run(*words)
        row[state] = time.perf_counter() - start
    speed = row["photos"] / row["warm_seconds"]
    return row | {"images_per_second": speed, "our_speed_over_this": ours["images_per_second"] / speed}


def as_table(rows: list[dict[str, Any]]) -> str:
    columns = {
        "case": ("case", "{}", None),
        "batch_size": ("batch", "{}", None),
        "photos": ("photos", "{}", None),
        "program": ("program", "{}", None),
        "cold_seconds": ("cold, s", "{:.1f}", None),
        "warm_seconds": ("warm, s", "{:.1f}", None),
        "images_per_second": ("images/s", "{:.2f}", None),
        "our_speed_over_this": ("ours / this", "{:.2f}x", None),
        "share_of_product_rate": ("of peak", "{:.0%}", None),
        "peak_bytes": ("step, GB", "{:.2f}", 1e9),
        "process_bytes": ("process, GB", "{:.2f}", 1e9),
    }
    lines = [[heading for heading, _, _ in columns.values()], ["---"] * len(columns)]
    lines += [
        [
            template.format(row[name] / unit if unit else row[name]) if row.get(name) else ""
            for name, (_, template, unit) in columns.items()
        ]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    on_gpu = (accelerator_extra() or "").startswith("cuda")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch and timm")
    parser.add_argument("--backbone", choices=("small", "base"), default="base" if on_gpu else "small")
    parser.add_argument("--image-size", type=int, default=518 if on_gpu else 224)
    parser.add_argument("--batch-size", type=int, default=32 if on_gpu else 8, help="for training")
    parser.add_argument("--accumulation-steps", type=int, default=1, help="ours alone")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="*", choices=PEER_MODES, default=list(PEER_MODES))
    photos = 11_788 if on_gpu else 800
    parser.add_argument("--commands", type=int, default=photos, metavar="PHOTOS", help="0 leaves them out")
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = compare(arguments) + (compare_commands(arguments) if arguments.commands else [])
    print((json.dumps if arguments.json else as_table)(results))

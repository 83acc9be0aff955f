"""Kills a training command at random moments, and checks that it ends with an undisturbed run's weights.

    python tools/kill_and_resume.py --kills 20 -- --config=demo --config.train.checkpoint_every=1

A kill is timed from the run's first write, or from its first write of a feature cache or a checkpoint,
so that kills land in those and not in Python's start-up. Equal bits are expected on a CPU only.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WRITES = {
    "features": "cache/features/.*.partial",
    "checkpoint": "run/checkpoints/*tmp*",
    "saved": "run/checkpoints/*[0-9]",
    "any": "run/events.*",
}


def start(flags: list[str], folder: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "pdisco_jax", "train", *flags, f"--workdir={folder / 'run'}"]
    shared = {"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "compiled")}
    shared["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    environment = shared | os.environ | {"PDISCO_CACHE": str(folder / "cache")}
    with (folder.parent / "log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def kill_during(write: str, delay: float, flags: list[str], folder: Path) -> bool:
    """False if the run ended first."""
    patterns = {WRITES[write], WRITES["any"]} if write == "features" else {WRITES[write]}

    def written() -> set[Path]:
        return {path for pattern in patterns for path in folder.glob(pattern)}

    before, process = written(), start(flags, folder)
    while process.poll() is None and written() <= before:
        time.sleep(0.002)
    time.sleep(delay)
    process.kill()
    if process.wait() > 0:
        sys.exit((folder.parent / "log").read_text())
    return process.returncode < 0


def final_weights(flags: list[str], folder: Path) -> bytes:
    if start(flags, folder).wait():
        sys.exit((folder.parent / "log").read_text())
    return (folder / "run/model/model.safetensors").read_bytes()


def main(kills: int, seed: int, flags: list[str]) -> None:
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        expected, disturbed = final_weights(flags, Path(scratch, "whole")), Path(scratch, "killed")
        for number in range(kills):
            write = "features" if number < max(kills // 6, 1) else rng.choice(["checkpoint", "any"])
            write = "saved" if number == kills - 1 else write
            delay = rng.uniform(0, 1 if write == "any" else 0.03)
            if not kill_during(write, delay, flags, disturbed):
                sys.exit(f"error: the run ended after {number} kills. Give it more epochs.")
            left = [*disturbed.glob("cache/features/*"), *disturbed.glob("run/checkpoints/*")]
            names = sorted(path.name[-26:] for path in left if len(path.name) != 64)  # not whole caches
            print(f"Kill {number + 1}, {delay:.2f} s after a write ({write}), left {names}")
        saved = [int(path.name) for path in disturbed.glob("run/checkpoints/*") if path.name.isdigit()]
        if final_weights(flags, disturbed) != expected:
            sys.exit("error: the weights differ.")
        # A run that began again would end with the same weights too.
        if not saved or f"Resuming after step {max(saved)} " not in Path(scratch, "log").read_text():
            sys.exit("error: the last run did not resume from a checkpoint. Give it more kills.")
    print(f"After {kills} kills, the weights are the same.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="+", help="for `pdisco train`, after --")
    main(**vars(parser.parse_args()))

"""Trains one run in a process of its own, and records what came of it."""

import os
import signal
import sys
import time
from pathlib import Path

from pdisco_jax.config.settings import flatten
from pdisco_jax.runtime.files import as_path, read_json
from pdisco_jax.weights.formats import CONFIG_FILE, METRICS_FILE
from pdisco_jax.weights.migrations import CHANGED_RECIPES
from pdisco_jax.workflows.sweep.child import run_child
from pdisco_jax.workflows.sweep.plan import Run
from pdisco_jax.workflows.sweep.records import Record, stamps_of

# `pdisco`, with this process's import path, so that it finds a user's method where the sweep did.
_COMMAND = "import os, sys; sys.path[:] = sys.argv.pop(1).split(os.pathsep); import pdisco_jax.__main__"


def log_file(run: Run) -> Path:
    return run.folder.with_suffix(".log")


def train(run: Run) -> str | None:
    """Returns why the run failed, if it did. `pdisco train` resumes it, or refuses another run's folder."""
    record, stamps = Record.of(run), stamps_of(run)
    start = time.monotonic() - record.seconds

    def keep_time() -> None:
        if record.scores is None:  # scoring a finished run again is no part of its cost
            record.seconds = time.monotonic() - start
            record.save(run)

    # Every setting is spelt out, so that editing a config during a sweep cannot change a checked run.
    flags = [f"--config.{key}={value}" for key, value in run.settings.items()]
    words = ["train", f"--config={run.row.source}", f"--workdir={run.folder}", *flags]
    run.folder.parent.mkdir(parents=True, exist_ok=True)
    with log_file(run).open("a") as output:
        command = [sys.executable, "-c", _COMMAND, os.pathsep.join(sys.path), *words]
        status = run_child(command, output, keep_time)
    if status < 0:
        return f"It was ended by signal {-status} ({signal.strsignal(-status)})."
    if status:
        return log_file(run).read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
    # A run of an earlier release keeps its own recipe, and must not stand for today's.
    stored = dict(flatten(read_json(as_path(run.folder / CONFIG_FILE))["config"]))
    changes = run.config.changes_from(stored).items()
    used = run.settings | {key: old for key, (old, _) in changes if key in CHANGED_RECIPES}
    Record(record.seconds, used, read_json(as_path(run.folder / METRICS_FILE)), stamps).save(run)
    return None

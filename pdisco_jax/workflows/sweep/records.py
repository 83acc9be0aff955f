"""What a sweep keeps beside each run's folder: its wall time and, once it has finished, its result."""

import dataclasses
import functools
import hashlib
import os
from pathlib import Path
from typing import Any, Self

from pdisco_jax.data.folders.listing import files_under
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, read_json, write_json
from pdisco_jax.weights.formats import METRICS_FILE
from pdisco_jax.workflows.sweep.plan import Run


@dataclasses.dataclass
class Record:
    seconds: float = 0.0
    settings: dict[str, Any] | None = None  # those that gave the scores
    scores: dict[str, Any] | None = None
    stamps: dict[str, str] = dataclasses.field(default_factory=dict)  # of the files that settings name

    @classmethod
    def of(cls, run: Run) -> Self:
        """The run's record. It is empty if the run would start anew, as once its folder is deleted."""
        has_progress = (run.folder / METRICS_FILE).exists() or any(run.folder.glob("checkpoints/*"))
        if not (has_progress and _path(run).exists()):
            return cls()
        try:
            return cls(**read_json(as_path(_path(run))))
        except (TypeError, UserError):
            raise UserError(f"{_path(run)} is damaged. Delete it, and the run is scored again.") from None

    def save(self, run: Run) -> None:
        write_json(as_path(_path(run)), dataclasses.asdict(self))

    def changes(self, run: Run) -> list[str]:
        """The settings in which the result differs from the run that is wanted."""
        if self.settings is None:
            return []
        # Free text may name other data or weights. Only `pdisco train` can tell, from their content.
        free = {key for key in run.config.free() if not isinstance(run.settings[key], str)}
        ignored = free | run.config.unused().keys() | ({"data.name"} if run.config.data.dir else set())
        edited = [f"the files of {key}" for key, x in stamps_of(run).items() if self.stamps.get(key, x) != x]
        return [key for key in run.config.changes_from(self.settings) if key not in ignored] + edited

    def finishes(self, run: Run) -> bool:
        return self.scores is not None and not self.changes(run)

    def state(self, run: Run) -> str:
        if changes := self.changes(run):
            return f"has other settings ({some_of(changes, 3)})"
        return "finished" if self.finishes(run) else "started" if self.seconds else "to run"


def stamps_of(run: Run) -> dict[str, str]:
    """A stamp for each setting that names data which is at hand."""
    named = {key: run.settings[key].splitlines() for key in ("data.dir", "data.labels", "data.masks")}
    stamps = {key: [data_stamp(path, os.path.abspath(run.out)) for path in named[key]] for key in named}
    return {key: " ".join(each) for key, each in stamps.items() if each and all(each)}


@functools.cache
def data_stamp(source: str, out: str) -> str:
    """A hash of the files' names, sizes and times. If it differs, `pdisco train` compares the content."""
    if not (root := as_path(source)).exists():
        return ""
    files = [x for x in files_under(root) if not str(x).startswith(out + os.sep)] if root.is_dir() else [root]
    listing = [
        (str(file), stat.length, stat.mtime) for file in files if file.exists() for stat in [file.stat()]
    ]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _path(run: Run) -> Path:
    """The record's file. It is not inside the folder, where a starting run clears away half-written files."""
    return run.folder.with_suffix(".json")

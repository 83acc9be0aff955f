"""What a sweep keeps beside each run's folder: its wall time and, once it has finished, its result."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from pdisco_jax.config import FREE_TO_CHANGE, default_config, flatten
from pdisco_jax.errors import UserError, some_of
from pdisco_jax.files import as_path, read_json, write_json
from pdisco_jax.sweep.plan import Run

METRICS_FILE = "metrics.json"


@dataclasses.dataclass
class Record:
    seconds: float = 0.0
    settings: dict[str, Any] | None = None  # those that gave the scores
    scores: dict[str, Any] | None = None

    @classmethod
    def of(cls, run: Run) -> Self:
        """Empty if the run would start from nothing, as it does once its folder is deleted."""
        has_progress = (run.folder / METRICS_FILE).exists() or any(run.folder.glob("checkpoints/*"))
        if not (has_progress and _path(run).exists()):
            return cls()
        try:
            return cls(**read_json(as_path(_path(run))))
        except (TypeError, UserError):
            raise UserError(
                f"{_path(run)} is damaged. Delete it, and the run will be scored again."
            ) from None

    def save(self, run: Run) -> None:
        write_json(as_path(_path(run)), dataclasses.asdict(self))

    def changes(self, run: Run) -> list[str]:
        """The settings in which the result differs from the run that is wanted."""
        if self.settings is None:
            return []
        before = dict(flatten(default_config())) | self.settings  # for settings that are newer than it
        return [
            key
            for key, value in run.settings.items()
            # Free text may name other data or weights. Only `pdisco train` can tell, from their content.
            if before.get(key) != value and (key not in FREE_TO_CHANGE or isinstance(value, str))
        ]

    def finishes(self, run: Run) -> bool:
        return self.scores is not None and not self.changes(run)

    def state(self, run: Run) -> str:
        if changes := self.changes(run):
            return f"has other settings ({some_of(changes, 3)})"
        return "finished" if self.finishes(run) else "started" if self.seconds else "to run"


def _path(run: Run) -> Path:
    """Not inside the folder, where a starting run clears away half-written files."""
    return run.folder.with_suffix(".json")

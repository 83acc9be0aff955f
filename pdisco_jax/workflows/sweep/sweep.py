"""A grid's runs in one folder, and the three things to do with them: list, train and tabulate."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock
from tabulate import tabulate

from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, read_json, write_json
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.workflows.sweep import runner, tables
from pdisco_jax.workflows.sweep.grid import Grid
from pdisco_jax.workflows.sweep.plan import Run, parse_folders, plan_runs, require_data
from pdisco_jax.workflows.sweep.records import Record, data_stamp

log = logging.getLogger(__name__)


class Sweep:
    def __init__(self, grid: Grid, out: str, data: Sequence[str], overrides: Mapping[str, str]) -> None:
        """Checks every config, and writes nothing."""
        if "://" in out:
            raise UserError(f"A sweep cannot keep its logs in {out}. Give --out a folder on this machine.")
        self.grid, self.out, self.overrides = grid, Path(out).expanduser(), overrides
        # Remembered, so that a sweep over one data set keeps the others' results in its tables.
        self._folders_file = as_path(self.out / "data_folders.json")
        remembered = read_json(self._folders_file) if self._folders_file.exists() else {}
        self._folders = remembered | parse_folders(grid, data)
        data_stamp.cache_clear()
        self.runs = plan_runs(grid, self.out, self._folders, overrides)

    def train(self, chosen: Sequence[Run]) -> list[Run]:
        """Trains those that are not finished, and returns those that failed."""
        for run in _unfinished(chosen):
            require_data(run)
        failed = []
        self._tables_folder()
        with self._lock():
            write_json(self._folders_file, self._folders)
            waiting = _unfinished(chosen)
            log.info("%d of %d runs are finished already.", len(chosen) - len(waiting), len(chosen))
            for number, run in enumerate(waiting, start=1):
                log.info("Run %d of %d: %s. Log: %s", number, len(waiting), run.name, runner.log_file(run))
                if (cause := runner.train(run)) is not None:
                    log.error("%s failed. %s", run.name, cause)
                    failed.append(run)
                tables.write_tables(self.grid, self.runs, self.overrides, self._tables_folder())
        return failed

    def tabulate(self) -> str:
        """Writes the whole grid's tables from what is finished, and returns the Markdown."""
        if others := [run.name for run in self.runs if Record.of(run).changes(run)]:
            log.warning(
                "Left out, because they finished with other settings or data: %s. Repeat their options, "
                "delete their folders or choose another --out. --list names the settings.",
                some_of(others, 3),
            )
        markdown = tables.write_tables(self.grid, self.runs, self.overrides, self._tables_folder())
        log.info("The tables are in %s.md, .csv and .tex.", self.out / self.grid.path.stem)
        return markdown

    def _tables_folder(self) -> OutputFolder:
        """Refuses tables that someone has edited."""
        folder, names = OutputFolder(as_path(self.out)), [self.grid.path.stem + x for x in tables.ENDINGS]
        folder.require_replaceable(names)
        return folder

    def _lock(self) -> filelock.AcquireReturnProxy:
        try:
            return filelock.FileLock(self.out / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another sweep is using {self.out}. Stop it, or choose another --out.") from None


def listing(runs: Sequence[Run]) -> str:
    return tabulate([(run.name, Record.of(run).state(run)) for run in runs], tablefmt="plain")


def _unfinished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not Record.of(run).finishes(run)]

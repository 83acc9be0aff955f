"""The latest training state, kept with orbax."""

import contextlib
import os
from collections.abc import Iterator
from typing import Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from pdisco_jax.runtime.errors import WRITE_FAULTS, UserError
from pdisco_jax.runtime.files import absolute
from pdisco_jax.training.step import TrainState


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        latest = ocp.checkpoint_managers.LatestN(1)
        options = ocp.CheckpointManagerOptions(preservation_policy=latest, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(absolute(folder), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._saving():
            self._manager.close()  # waits for a save in flight

    def exist(self) -> bool:
        return self._manager.latest_step() is not None

    def save(self, step: int, state: TrainState) -> None:
        """Copies the state, and writes it in the background."""
        with self._saving():
            self._manager.save(step, args=ocp.args.StandardSave(state))

    def check(self) -> None:
        """Raises at once if a save has failed in the background."""
        with self._saving():
            self._manager.check_for_errors()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # orbax passes on whatever its storage raises.
            text = f"{error} {error.__cause__}"
            known = [
                f"{os.strerror(n)}. {cure}" for n, cure in WRITE_FAULTS.items() if os.strerror(n) in text
            ]
            cause = known[0] if known else " ".join(str(error).split())[:300]
            folder = self._manager.directory
            raise UserError(
                f"Cannot write a checkpoint in {folder}, and the last one is whole. {cause}"
            ) from error

    def restore(self, fresh: TrainState) -> TrainState:
        """The latest state, on the devices that `fresh` is on, or `fresh` itself if there is none."""
        if (step := self._manager.latest_step()) is None:
            return fresh
        target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), fresh)
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(target))
        except Exception as error:  # orbax wraps its storage errors in a plain Exception.
            folder = self._manager.directory / str(step)
            raise UserError(
                f"Cannot read the checkpoint {folder} ({str(error)[:120]}). "
                "Restore it, or remove it to start again."
            ) from error

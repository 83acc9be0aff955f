"""Shows a run as it goes: a progress bar, a line now and then, `history.jsonl` and TensorBoard."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from etils import epath
from PIL import Image
from tqdm import tqdm

from pdisco_jax.report.curves import HISTORY_FILE, read_history
from pdisco_jax.runtime import buckets
from pdisco_jax.runtime.files import atomically
from pdisco_jax.runtime.progress import progress_bar

# For a type's name alone, tensorboardX would import PyTorch, which takes 1.5 s and 0.2 GB.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
finally:
    if sys.modules["torch"] is None:
        del sys.modules["torch"]

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30  # a log file has no progress bar
_TRAINING_PHOTOS = ".training_photos"  # ends the name of the events that show them


def remove_training_pictures(workdir: epath.Path) -> None:
    for file in list(workdir.glob(f"events.out.tfevents.*{_TRAINING_PHOTOS}")):
        file.unlink()


class Monitor:
    def __init__(self, workdir: epath.Path, steps: range, steps_per_epoch: int, batch_size: int) -> None:
        self._steps, self._steps_per_epoch, self._batch_size = steps, steps_per_epoch, batch_size
        # What an interrupted run logged after its last checkpoint is about to be logged again.
        kept = [row for row in read_history(workdir) if row["step"] <= steps.start]
        self._open = contextlib.ExitStack()
        folder = self._open.enter_context(buckets.appendable(workdir))
        self._history = folder / HISTORY_FILE
        with atomically(self._history) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in kept))
        self._folder, self._writers = folder, dict[str, EventsWriter]()
        # TensorBoard then drops the events of later steps.
        self._write_event(steps.start + 1, session_log=SessionLog(status=SessionLog.START))
        self._bar = progress_bar("Training", steps.stop, "step", initial=steps.start)
        self._clock: tuple[int, float] | None = None
        self._last_line = time.monotonic()
        self._latest: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._open.close()

    def step_done(self, step: int, logged: Mapping[str, float]) -> None:
        self._bar.update()
        now = time.monotonic()
        self._clock = since_step, since = self._clock or (step, now)  # the first step includes compiling
        if not logged:
            return
        values = dict(logged)
        if step > since_step:
            values["train/images_per_second"] = (step - since_step) * self._batch_size / (now - since)
        self._latest = values
        self._record(step, values)
        self._bar.set_postfix_str(self._summary())
        if step == self._steps.stop or now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = (self._steps.stop - step) * (now - since) / max(step - since_step, 1)
            epoch, epochs = step / self._steps_per_epoch, self._steps.stop // self._steps_per_epoch
            eta = tqdm.format_interval(left)
            log.info("Epoch %.1f of %d: %s, %s left.", epoch, epochs, self._summary(), eta)

    def validated(self, step: int, scores: Mapping[str, Any]) -> None:
        values = {name: value for name, value in scores.items() if isinstance(value, float)}
        self._record(step, {f"validation/{name}": value for name, value in values.items()})
        if shown := [f"{x} {values[x]:.1f}" for x in ("top1", "nmi", "foreground_iou") if x in values]:
            log.info("Validation: %s.", ", ".join(shown))

    def _record(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._write_event(step, summary=summary.scalar(name, value))
        with self._history.open("a") as history:
            history.write(json.dumps({"step": step, "epoch": step / self._steps_per_epoch, **values}) + "\n")

    def picture(self, step: int, picture: Image.Image, of_training: bool) -> None:
        image = summary.image("parts", np.asarray(picture), dataformats="HWC")
        self._write_event(step, _TRAINING_PHOTOS * of_training, summary=image)

    def _write_event(self, step: int, suffix: str = "", **content: Any) -> None:
        """Writes at once. SummaryWriter's thread dies on a full disk, and its queue then blocks for ever."""
        if suffix not in self._writers:
            self._writers[suffix] = EventsWriter(str(self._folder / "events"), suffix)
            self._open.callback(self._writers[suffix].close)
        self._writers[suffix].write_event(Event(wall_time=time.time(), step=step, **content))
        self._writers[suffix].flush()

    def _summary(self) -> str:
        speed = self._latest.get("train/images_per_second")
        return f"loss {self._latest['loss/total']:.3f}" + (f", {speed:.1f} images/s" if speed else "")

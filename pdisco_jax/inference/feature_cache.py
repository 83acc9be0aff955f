"""Keeps each image's features between epochs and between runs: in memory, else on disk, else not at all."""

import contextlib
import dataclasses
import functools
import logging
import os
import pathlib
import re
import shutil
import time
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath

from pdisco_jax.data.dataset import Example
from pdisco_jax.inference.encoder import Encoder, Encoding
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, cache_dir, is_draft, is_writable

log = logging.getLogger(__name__)

_LEFT_FREE = 2 * 10**9  # bytes of disk, for checkpoints and everything else
_KEPT_UNUSED, _KEPT_UNFINISHED = 14 * 24 * 3600, 600  # seconds

Reader = Callable[[int], np.void]  # an image's record, by view


class FeatureCache:
    def __init__(self, encoder: Encoder, memory_bytes: float) -> None:
        self.encoder, self._memory_left = encoder, memory_bytes
        self._folder = cache_dir() / "features"
        self._is_writable = is_writable(self._folder)
        if self._is_writable:
            _tidy(self._folder)

    def attach(
        self,
        examples: Sequence[Example],
        purpose: str,
        encoding: Encoding,
        title: str,
        in_memory: bool = True,
    ) -> Sequence[Example]:
        """Gives the examples their `cached` features. Earlier calls have first call on memory."""
        if not examples or not (readers := self._store(examples, encoding, title, in_memory)):
            return examples
        views = ([functools.partial(read, view) for view in range(encoding.count)] for read in readers)
        return [
            dataclasses.replace(x, cached={**x.cached, purpose: y})
            for x, y in zip(examples, views, strict=True)
        ]

    def remembered(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """A float32 vector that was fitted to cached features, and is kept like them."""
        content = _read_checked(path := self._folder / key)
        if hosts.everywhere(content is not None):
            return np.frombuffer(content or b"", np.float32)
        vector = compute()
        if self._is_writable and _free_bytes(self._folder) > _LEFT_FREE:
            _write_checked(path, vector.astype(np.float32).tobytes())
        return vector

    def _store(
        self, examples: Sequence[Example], encoding: Encoding, title: str, in_memory: bool
    ) -> list[Reader]:
        record = self.encoder.record(encoding)
        paths, each = (
            [self._folder / key for key in self.encoder.keys(encoding, examples)],
            encoding.count * record.itemsize,
        )
        fits_memory = in_memory and hosts.everywhere(len(paths) * each <= self._memory_left)

        def reader(path: pathlib.Path, content: bytes) -> Reader:
            if fits_memory:
                return np.frombuffer(content, record).__getitem__
            # Plain reads leave the memory to the system's cache, where a mapping would not.
            return lambda view: np.fromfile(path, record, count=1, offset=view * record.itemsize)[0]

        readers = {n: reader(x, y) for n, x in enumerate(paths) if len(y := _read_checked(x) or b"") == each}
        is_missing = hosts.gather(np.array([[n not in readers for n in range(len(paths))]])).any(axis=0)
        missing = np.flatnonzero(is_missing).tolist()
        fits_disk = hosts.everywhere(
            not missing
            or (self._is_writable and len(missing) * each + _LEFT_FREE <= _free_bytes(self._folder))
        )
        about = f"Features of the {title} ({len(paths) * each / 1e9:.2f} GB)"
        if not (fits_disk or fits_memory):
            if encoding.is_random:  # Drawing anew would be another recipe.
                raise UserError(
                    f"{about} need room in {self._folder} or data.cache_gb. Make room, or lower "
                    "data.cached_views."
                )
            log.info("%s: recomputed at each use, since %s is full or read-only.", about, self._folder)
            return []
        where = (
            f"in {self._folder}"
            if fits_disk
            else f"in memory alone, since {self._folder} is full or read-only"
        )
        log.info(
            "%s: %d reused, %d to compute, kept %s.", about, len(paths) - len(missing), len(missing), where
        )
        for place, records in zip(
            missing, self.encoder.encode(encoding, examples, missing) if missing else (), strict=True
        ):
            readers[place] = reader(paths[place], content := records.tobytes())
            if fits_disk:
                _write_checked(paths[place], content)
        self._memory_left -= fits_memory * len(paths) * each
        return [readers[place] for place in range(len(paths))]


def _write_checked(path: pathlib.Path, content: bytes) -> None:
    with atomically(epath.Path(path)) as draft:
        draft.write_bytes(content + zlib.crc32(content).to_bytes(4))


def _read_checked(path: pathlib.Path) -> bytes | None:
    """The file's content, if it is there and its checksum holds."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(path)
    return content if zlib.crc32(content := stored[:-4]).to_bytes(4) == stored[-4:] else None


def _tidy(folder: pathlib.Path) -> None:
    """Deletes our own files that have long been unused or were left unfinished, and nothing else."""
    for entry in os.scandir(folder):
        if is_draft(entry.name) or re.fullmatch(r"[0-9a-f]{64}", entry.name):
            with contextlib.suppress(OSError):  # another run may be tidying too
                if time.time() - entry.stat().st_mtime > (
                    _KEPT_UNFINISHED if is_draft(entry.name) else _KEPT_UNUSED
                ):
                    os.unlink(entry)


def _free_bytes(folder: pathlib.Path) -> int:
    return shutil.disk_usage(folder).free

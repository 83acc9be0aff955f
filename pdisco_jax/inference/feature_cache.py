"""Keeps features between epochs and between runs: in memory, else on disk, else not at all."""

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
from pdisco_jax.runtime.files import atomically, cache_dir, is_writable, remove_dead_drafts

log = logging.getLogger(__name__)

_LEFT_FREE = 2 * 10**9  # bytes of disk, for checkpoints and everything else
_CHUNK = 2**22
_KEPT_UNUSED = 14 * 24 * 3600  # seconds


class FeatureCache:
    def __init__(self, encoder: Encoder, memory_bytes: float) -> None:
        self._encoder, self._memory_left = encoder, memory_bytes
        self._folder = cache_dir() / "features"
        self._is_writable = is_writable(self._folder)
        if self._is_writable:
            _tidy(self._folder)

    def attach(
        self, examples: Sequence[Example], purpose: str, encoding: Encoding, title: str
    ) -> Sequence[Example]:
        """Gives the examples their `cached` features. Earlier calls have first call on memory."""
        if not examples or not (read := self._store(examples, encoding, title)):
            return examples
        views = np.arange(len(examples) * encoding.count).reshape(len(examples), -1).tolist()
        readers = ({purpose: [functools.partial(read, n) for n in numbers]} for numbers in views)
        pairs = zip(examples, readers, strict=True)
        return [dataclasses.replace(x, cached={**x.cached, **own}) for x, own in pairs]

    def _store(
        self, examples: Sequence[Example], encoding: Encoding, title: str
    ) -> Callable[[int], np.void] | None:
        record, path = self._encoder.record(encoding), self._folder / self._encoder.key(encoding, examples)
        size = len(examples) * encoding.count * record.itemsize
        fits_memory = hosts.everywhere(size <= self._memory_left)
        fits_disk = hosts.everywhere(self._is_writable and size + _LEFT_FREE <= _free_bytes(self._folder))

        def report(where: str) -> None:
            log.info("Features of the %s (%.2f GB): %s.", title, size / 1e9, where)

        if hosts.everywhere(_is_whole(path, size)):
            report(f"reused from {self._folder}")
            with contextlib.suppress(OSError):  # the cache may be read-only
                path.touch()
        elif fits_disk:
            report(f"computed once, and kept in {self._folder}")
            with atomically(epath.Path(path), locked=True) as draft, open(draft, "wb") as file:
                checksum = 0
                for content in map(np.void.tobytes, self._encoder.encode(encoding, examples)):
                    file.write(content)
                    checksum = zlib.crc32(content, checksum)
                file.write(checksum.to_bytes(4))
        elif fits_memory:
            report(f"computed once, and kept in memory alone, since {self._folder} is full or read-only")
            self._memory_left -= size
            records = self._encoder.encode(encoding, examples)
            return np.fromiter(records, record, size // record.itemsize).__getitem__
        elif encoding.is_random:  # Drawing anew would be another recipe.
            raise UserError(
                f"The {title} need {size / 1e9:.1f} GB, in {self._folder} or in data.cache_gb. "
                "Make room, or lower data.cached_views."
            )
        else:
            report(f"recomputed at each use: {self._folder} is full or read-only")
            return None

        if not fits_memory:  # Plain reads leave the memory to the system's cache, where a mapping would not.
            return lambda index: np.fromfile(path, record, count=1, offset=index * record.itemsize)[0]
        self._memory_left -= size
        return np.fromfile(path, record, size // record.itemsize).__getitem__


def _tidy(folder: pathlib.Path) -> None:
    """Deletes our own files that have long been unused, and nothing else."""
    remove_dead_drafts(epath.Path(folder))
    for file in folder.iterdir():
        with contextlib.suppress(OSError):  # another run may be tidying too
            if re.fullmatch(r"[0-9a-f]{64}", file.name) and time.time() - file.stat().st_mtime > _KEPT_UNUSED:
                file.unlink()


def _is_whole(path: pathlib.Path, size: int) -> bool:
    """Whether a file has this many bytes of records, and then their checksum."""
    if not (os.access(path, os.R_OK) and path.stat().st_size == size + 4):
        return False
    with path.open("rb") as file:
        checksum = 0
        for start in range(0, size, _CHUNK):
            checksum = zlib.crc32(file.read(min(_CHUNK, size - start)), checksum)
        return file.read() == checksum.to_bytes(4)


def _free_bytes(folder: pathlib.Path) -> int:
    return shutil.disk_usage(folder).free

"""Keeps each image's features between epochs and between runs: in memory, else on disk, else not at all."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import pathlib
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from etils import epath

from pdisco_jax.data.dataset import Example, numbered
from pdisco_jax.discovery import settings
from pdisco_jax.masks.probe import Probe
from pdisco_jax.pipeline.encoder import Encoder, Encoding, ViewFeatures
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, cache_dir, is_draft, is_writable
from pdisco_jax.runtime.progress import with_progress

log = logging.getLogger(__name__)

_LEFT_FREE = 2 * 10**9  # bytes of disk, for checkpoints and everything else
_KEPT_UNUSED, _KEPT_UNFINISHED = 14 * 24 * 3600, 600  # seconds


class FeatureCache:
    """`store` computes and keeps examples' features, and `get_or_encode` gives them, stored or not."""

    def __init__(self, encoder: Encoder, memory_bytes: float) -> None:
        self.encoder = encoder
        self._memory_left = memory_bytes
        # By key: a record for each view if they are in memory, or None if they are in a file that is whole.
        self._stored: dict[str, np.ndarray | None] = {}
        self._folder = cache_dir() / "features"
        self._is_writable = is_writable(self._folder)
        if self._is_writable:
            _tidy(self._folder)

    def get_or_encode(self, examples: Sequence[Example], encoding: Encoding) -> Iterator[list[ViewFeatures]]:
        """The features of each example's views. If some are not stored, this host computes them again."""
        keys = self.encoder.keys(examples, encoding)
        if not self._stored.keys() >= set(keys):
            return self.encoder.encode(examples, encoding)
        record = self.encoder.record_type(encoding)
        return ([self._read(key, record, view) for view in range(encoding.count)] for key in keys)

    def store(
        self, examples: Sequence[Example], encoding: Encoding, title: str, in_memory: bool = True
    ) -> None:
        """Computes the features that are not on disk yet, and keeps them. The hosts share the work.

        Args:
          examples: each is seeded by its place here.
          encoding: which views of them.
          title: what they are, for the log.
          in_memory: whether they may take memory too. Earlier calls have first call on it.
        """
        examples = numbered(examples)
        keys, record = self.encoder.keys(examples, encoding), self.encoder.record_type(encoding)
        new_keys = [key for key in keys if key not in self._stored]
        if hosts.everywhere(not new_keys):
            return
        bytes_each = encoding.count * record.itemsize
        total = len(keys) * bytes_each
        fits_memory = in_memory and hosts.everywhere(total <= self._memory_left)

        for key in with_progress(new_keys, "Checking the cache", len(new_keys)):
            content = _read_checked(self._folder / key)
            if content is not None and len(content) == bytes_each:
                self._stored[key] = np.frombuffer(content, record) if fits_memory else None
        is_missing = hosts.gather(np.array([[key not in self._stored for key in keys]])).any(axis=0)
        missing = [examples[index] for index in np.flatnonzero(is_missing)]
        fits_disk = hosts.everywhere(not missing or self._has_room(len(missing) * bytes_each))

        about, no_room = (
            f"Features of the {title} ({total / 1e9:.2f} GB)",
            f"{self._folder} is full or read-only",
        )
        if not (fits_disk or fits_memory):
            if encoding.is_drawn:  # Drawing anew would be another recipe.
                raise UserError(
                    f"{about} need room in {self._folder} or data.cache_gb. Make room, or lower "
                    "data.cached_views."
                )
            log.info("%s: recomputed at each use, since %s.", about, no_room)
            return
        where = f"in {self._folder}" if fits_disk else f"in memory alone, since {no_room}"
        log.info(
            "%s: %d reused, %d to compute, kept %s.", about, len(keys) - len(missing), len(missing), where
        )

        encoded = hosts.share_work(functools.partial(self.encoder.encode, encoding=encoding), missing)
        for example, views in with_progress(zip(missing, encoded, strict=True), "Encoding", len(missing)):
            records = np.array([tuple(x[name] for name in record.names or ()) for x in views], record)
            if fits_disk:
                _write_checked(self._folder / keys[example.index], records.tobytes())
            self._stored[keys[example.index]] = records if fits_memory else None
        if fits_memory:
            self._memory_left -= total

    def with_cached_views(self, examples: Sequence[Example], encoding: Encoding) -> Sequence[Example]:
        """The examples with a reader for each view, which training takes at random, if they are stored."""
        keys, record = self.encoder.keys(numbered(examples), encoding), self.encoder.record_type(encoding)
        if not self._stored.keys() >= set(keys):
            return examples
        attached = []
        for example, key in zip(examples, keys, strict=True):
            readers = [functools.partial(self._read, key, record, view) for view in range(encoding.count)]
            attached.append(dataclasses.replace(example, cached_views=readers))
        return attached

    def probe(
        self, fit: Callable[[], Probe], examples: Sequence[Example], encoding: Encoding, start: bytes
    ) -> Probe:
        """What `fit` gives, which is kept for later runs with the same features, `start` and settings."""
        inputs = "".join([settings.digest(), *self.encoder.keys(examples, encoding)]).encode() + start
        path = self._folder / hashlib.sha256(inputs).hexdigest()
        content = _read_checked(path)
        if hosts.everywhere(content is not None):
            return np.frombuffer(content or b"", np.float32)
        probe = np.asarray(hosts.from_leader(fit()), np.float32)
        if self._has_room(probe.nbytes):
            _write_checked(path, probe.tobytes())
        return probe

    def _has_room(self, size: int) -> bool:
        return self._is_writable and size + _LEFT_FREE <= shutil.disk_usage(self._folder).free

    def _read(self, key: str, record: np.dtype, view: int) -> ViewFeatures:
        records = self._stored[key]
        if records is not None:
            fields = records[view]
        else:  # Plain reads leave the memory to the system's cache, where a mapping would not.
            fields = np.fromfile(self._folder / key, record, count=1, offset=view * record.itemsize)[0]
        return {name: fields[name] for name in record.names or ()}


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
    content, checksum = stored[:-4], stored[-4:]
    return content if zlib.crc32(content).to_bytes(4) == checksum else None


def _tidy(folder: pathlib.Path) -> None:
    """Deletes our own files that have long been unused or were left unfinished, and nothing else."""
    for entry in os.scandir(folder):
        if is_draft(entry.name) or re.fullmatch(r"[0-9a-f]{64}", entry.name):
            kept_for = _KEPT_UNFINISHED if is_draft(entry.name) else _KEPT_UNUSED
            with contextlib.suppress(OSError):  # another run may be tidying too
                if time.time() - entry.stat().st_mtime > kept_for:
                    os.unlink(entry)

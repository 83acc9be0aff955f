"""The rule for every result: replace only what we wrote and nobody has changed, and do it atomically."""

import contextlib
import hashlib
import threading
from collections.abc import Iterable, Iterator

import filelock
from etils import epath

from pdisco_jax.runtime import buckets
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import atomically

_LEDGER = ".pdisco_written"


class OutputFolder:
    """A folder whose hidden ledger holds a hash of each file that we have written there."""

    def __init__(self, path: epath.Path, flag: str = "--out") -> None:
        self.path, self._flag, self._ledger, self._lock = path, flag, path / _LEDGER, threading.Lock()
        self._read_ledger()

    def _read_ledger(self) -> None:
        buckets.forget_listings(self.path)
        # A bucket cannot append, so there the ledger is a folder of empty files.
        self._is_listed = buckets.in_bucket(self.path) or self._ledger.is_dir()
        self._written: set[str] = set()
        if self._ledger.exists() and self._is_listed:
            self._written = {entry.name for entry in self._ledger.iterdir()}
        elif self._ledger.exists():
            self._written = set(self._ledger.read_bytes().decode(errors="ignore").split())

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Call it before the work, so that a refusal costs nothing."""
        if foreign := [name for name in names if (self.path / name).exists() and not self.is_ours(name)]:
            raise UserError(
                f"Not replacing {some_of(foreign, 5)} in {self.path}: changed, or not known to be written "
                f"by this tool. Move or delete that, or choose another {self._flag}."
            )

    def write(self, name: str, content: bytes) -> None:
        self.require_replaceable([name])
        with atomically(self.path / name) as draft:
            draft.write_bytes(content)
            self._record(name, content)  # first, so that a kill leaves no file of ours unknown

    def remove(self, name: str) -> None:
        self.require_replaceable([name])
        (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other commands out. A lock dies with its process, and a bucket's lease soon after."""
        with contextlib.ExitStack() as held:
            try:
                if buckets.in_bucket(self.path):
                    held.enter_context(buckets.lease(self.path))
                else:
                    held.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
            except (filelock.Timeout, BlockingIOError):
                raise UserError(
                    f"Another run is using {self.path}. Stop it, or choose another {self._flag}."
                ) from None
            self._read_ledger()  # The last holder may have added to it.
            yield

    def is_ours(self, name: str) -> bool:
        """Whether the file is as we wrote it."""
        return (path := self.path / name).is_file() and _hash(name, path.read_bytes()) in self._written

    def _record(self, name: str, content: bytes) -> None:
        if (entry := _hash(name, content)) in self._written:
            return
        if self._is_listed:
            (self._ledger / entry).write_bytes(b"")
        else:
            with self._lock, self._ledger.open("a") as ledger:
                ledger.write(f"\n{entry}")  # A full disk may have cut the line before.
        self._written.add(entry)


def _hash(name: str, content: bytes) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape") + b"\0" + content).hexdigest()[:32]

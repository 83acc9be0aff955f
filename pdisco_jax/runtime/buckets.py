"""What a Cloud Storage bucket needs in place of a disk's locks, renames and appends."""

import contextlib
import logging
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath
from etils.epath import backend

from pdisco_jax.runtime.errors import UserError

log = logging.getLogger(__name__)

_LEASE_FILE = ".lock"
# In seconds. A bucket takes one write a second to each name.
_BETWEEN_RENEWALS = 5.0
_LEASE_LASTS = 60.0
_BETWEEN_UPLOADS = 30.0


def in_bucket(path: epath.Path) -> bool:
    return str(path).startswith("gs://")


def forget_listings(folder: epath.Path) -> None:
    """gcsfs remembers a listing for ever, and so misses what other processes have written since."""
    if in_bucket(folder):
        backend.fsspec_backend.fs(folder).invalidate_cache(str(folder))


def upload(source: epath.Path, destination: epath.Path) -> None:
    """An object appears whole or not at all. A folder's JSON goes last, so it vouches for the rest."""
    if not source.is_dir():
        destination.write_bytes(source.read_bytes())
        return
    for entry in sorted(source.iterdir(), key=lambda entry: entry.suffix == ".json"):
        upload(entry, destination / entry.name)


@contextlib.contextmanager
def appendable(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields `folder`, or for a bucket a local one, whose files are uploaded now and then and at the end."""
    if not in_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        local = epath.Path(name)
        try:
            with _repeating(lambda: upload(local, folder), _BETWEEN_UPLOADS):
                yield local
        finally:
            upload(local, folder)


@contextlib.contextmanager
def lease(folder: epath.Path) -> Iterator[None]:
    """A lock that lapses unless it is renewed. Raises BlockingIOError if a live run holds it."""
    import tensorstore

    def read() -> tensorstore.KvStore.ReadResult:
        return store.read(_LEASE_FILE).result()

    def replace(seen: tensorstore.KvStore.ReadResult, holder: bytes | None) -> None:
        """The bucket ignores this if another run has written since `seen`."""
        store.write(_LEASE_FILE, holder, if_equal=seen.stamp.generation).result()

    def renew() -> None:
        if (seen := read()).value != ours:
            log.error("error: This run lost its hold on %s to another, so it stops without saving.", folder)
            os._exit(1)  # an orderly stop would write into the other's folder
        replace(seen, ours)

    ours = uuid.uuid4().hex.encode()
    try:
        store = tensorstore.KvStore.open(f"{folder}/").result()
        first = seen = read()
        if first.value:
            log.info("Waiting up to %d seconds to see if the last run in %s is alive.", _LEASE_LASTS, folder)
        # Watching for a renewal needs no agreement between machines' clocks.
        lapses = time.monotonic() + _LEASE_LASTS
        while seen.value and time.monotonic() < lapses:
            time.sleep(_BETWEEN_RENEWALS / 5)
            if (seen := read()).value and seen.stamp.generation != first.stamp.generation:
                raise BlockingIOError
        replace(seen, ours)
        if read().value != ours:
            raise BlockingIOError
    except ValueError as error:  # tensorstore's type for every refusal
        raise UserError(
            f"Cannot write in {folder} ({str(error)[:120]}). Check the bucket's name and your access to it."
        ) from error
    try:
        with _repeating(renew, _BETWEEN_RENEWALS):
            yield
    finally:
        with contextlib.suppress(ValueError):  # it lapses anyway
            if (seen := read()).value == ours:
                replace(seen, None)


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(seconds):
            try:
                action()
            except Exception as error:  # The network may be back by the next turn.
                log.warning("Cannot reach the bucket (%.120s). Trying again.", error)

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

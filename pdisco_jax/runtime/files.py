"""Where the cache is, and how to write so that a failure leaves nothing half done."""

import contextlib
import json
import os
import pathlib
import re
import tempfile
import unicodedata
import uuid
from collections.abc import Iterator
from typing import Any

import platformdirs
from etils import epath

from pdisco_jax.runtime.buckets import in_bucket, upload
from pdisco_jax.runtime.errors import WRITE_FAULTS, UserError

_MAX_JSON_BYTES = 10**9
_OUTPUT_MARK = ".pdisco_output"


def as_path(path: epath.PathLike) -> epath.Path:
    """Expands `~`, which a shell leaves alone in `--flag=~/folder`."""
    if re.match(r"(?!gs://[^/])\w+://", os.fspath(path)):
        raise UserError(f"Cannot open {path}. Give a path on this machine, or one like gs://BUCKET/FOLDER.")
    return epath.Path(path).expanduser()


def absolute(path: epath.Path) -> epath.Path:
    """epath's `resolve` takes gs://bucket for a relative path."""
    return path if in_bucket(path) else path.resolve()


def cache_dir() -> pathlib.Path:
    chosen = os.environ.get("PDISCO_CACHE") or platformdirs.user_cache_dir("pdisco_jax")
    return pathlib.Path(chosen).expanduser()


def is_writable(folder: pathlib.Path) -> bool:
    """Makes the folder if it can."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def atomically(destination: epath.Path) -> Iterator[epath.Path]:
    """Yields a local path for a file or folder, which becomes `destination` if the block succeeds."""
    if in_bucket(destination):
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := epath.Path(folder) / destination.name)
            upload(draft, destination)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.parent / f".{destination.name[:48]}.{uuid.uuid4().hex[:8]}.partial"
    try:
        yield draft
        draft.replace(destination)
    except OSError as error:
        if error.errno in WRITE_FAULTS:  # whose message would name the draft, or no file
            raise OSError(error.errno, error.strerror, str(destination)) from error
        raise
    finally:
        _remove(draft)


def is_draft(name: str) -> bool:
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", name))


def remove_dead_drafts(folder: epath.Path) -> None:
    """Deletes the drafts that killed processes left, in a folder that no live one writes in."""
    for draft in [entry for entry in folder.iterdir() if is_draft(entry.name)]:
        _remove(draft)


def _remove(path: epath.Path) -> None:
    path.rmtree() if path.is_dir() else path.unlink(missing_ok=True)


def mark_as_output(folder: epath.Path) -> None:
    """Fingerprints a folder so that the pictures in it are never taken for the user's photos."""
    folder.mkdir(parents=True, exist_ok=True)
    if not is_output(folder):
        (folder / _OUTPUT_MARK).write_text(
            "pdisco_jax wrote this folder, and does not search it for photos.\n"
        )


def is_output(folder: epath.Path) -> bool:
    return (folder / _OUTPUT_MARK).exists()


def refuse_existing(*destinations: epath.Path) -> None:
    for path in destinations:
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise UserError(f"{path} exists already. Remove it, or give another name.")


def read_annotations(path: epath.Path, limit: int) -> bytes:
    if (size := path.stat().length) > limit:
        raise UserError(
            f"{path} has {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f}. Is it the right file?"
        )
    return path.read_bytes()


def decoded(content: bytes) -> str:
    """Text by its byte order mark, or else as UTF-8, or else as Windows saves it in western Europe."""
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def tidy_text(text: str) -> str:
    """With single spaces, accents in one code point, and none of the NULs that pad fixed-width exports."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(decoded(read_annotations(path, _MAX_JSON_BYTES)))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from its source.") from error


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: epath.Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_bytes(json_bytes(value))

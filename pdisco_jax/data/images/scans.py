"""One quick look at each image before any work: is it whole, is it a mask, and what are its hashes?"""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence

import numpy as np
from PIL import Image

from pdisco_jax.data.images import perceptual_hash
from pdisco_jax.data.images.files import ImageFile, read_in_parallel
from pdisco_jax.data.images.perceptual_hash import BYTES, NUM_HASHES
from pdisco_jax.runtime.errors import UserError, some_of

log = logging.getLogger(__name__)

_SCAN = np.dtype(
    [("digest", "S64"), ("hashes", "u1", (NUM_HASHES, BYTES)), ("size", "i4", 2), ("is_flat", "?")]
)


def scan(files: Sequence[ImageFile]) -> np.ndarray:
    """A record for each file, which it then remembers. That of a damaged one has no digest."""
    unread = [file for file in files if "scan" not in vars(file)]
    for file, record in zip(unread, read_in_parallel(_scanned, unread), strict=True):
        vars(file)["scan"] = record
        (fields,) = np.frombuffer(record, _SCAN)
        if fields["digest"]:
            vars(file).update(digest=fields["digest"].decode(), known_size=tuple(fields["size"].tolist()))
    return np.frombuffer(b"".join(vars(file)["scan"] for file in files), _SCAN)


def require_readable(files: Sequence[ImageFile]) -> np.ndarray:
    """The files' scans, or an error once every damaged file has been named."""
    scans, faults = scan(files), {}
    for index in np.flatnonzero(scans["digest"] == b"").tolist():
        try:
            files[index].decode()
        except UserError as error:
            faults[files[index].origin] = str(error)
    refuse_faults(faults, "images")
    return scans


def refuse_faults(faults: dict[str, str], kind: str) -> None:
    """Raises one fault, or logs several and raises their count."""
    if len(faults) == 1:
        raise UserError(*faults.values())
    for fault in faults.values():
        log.error("%s", fault)
    if faults:
        raise UserError(f"{len(faults)} {kind} cannot be used: {some_of(faults, 20)}. Mend or remove them.")


def _scanned(file: ImageFile) -> bytes:
    try:
        content = file.read()
        held = dataclasses.replace(file, read=lambda: content)
        image, size = held.decode(at_least=64), held.size()
    except (UserError, OSError):
        return bytes(_SCAN.itemsize)
    digest, hashes = hashlib.sha256(content), perceptual_hash.perceptual_hashes(image)
    hashes = np.frombuffer(digest.digest(), np.uint8) if hashes is None else hashes
    return np.array((digest.hexdigest(), hashes, size, _is_flat(image)), _SCAN).tobytes()


def _is_flat(image: Image.Image) -> bool:
    """Whether it looks like a mask: regions of a few exact colours, or black and white but for its edges."""
    small = image.resize((96, 96), Image.Resampling.NEAREST)
    if small.getcolors(64):
        pixels = np.asarray(small)
        if np.mean((pixels[1:] == pixels[:-1]).all(axis=-1)) > 0.8:
            return True
    levels = np.reshape(small.histogram(), (3, 256))
    return bool((levels[:, :16].sum(axis=1) + levels[:, -16:].sum(axis=1)).min() > 0.93 * 96**2)

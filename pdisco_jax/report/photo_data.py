"""The photos and masks that a report's script draws, within a budget of bytes."""

import base64
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from pdisco_jax.data.images.files import THREADS, ImageFile
from pdisco_jax.masks.pixels import fitted
from pdisco_jax.report import overlays
from pdisco_jax.report.findings import Finding
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.threads import in_threads

Entry = dict[str, object]  # one photo, as JSON for the script

_BUDGET = 31 * 10**6  # bytes of pictures and masks. Base 64 and the rest bring the file to under 50 MB
_LARGEST, _SMALLEST = 900, 96  # pixels
_BYTES_PER_PIXEL = 0.09  # of a square with the longer side, in a usual photo


def photo_data(findings: Sequence[Finding]) -> list[Entry]:
    entries = in_threads(lambda finding: _entry(finding, _BUDGET // len(findings)), findings, THREADS)
    return list(with_progress(entries, "Drawing", len(findings)))


def _entry(finding: Finding, room: int) -> Entry:
    """One photo, in about `room` bytes."""
    example, mask = finding.example, finding.mask
    while len(packed := zlib.compress(mask.tobytes())) > room // 3 and max(mask.size) > 16:
        mask = mask.resize(fitted(mask.size, max(mask.size) * 2 // 3), Image.Resampling.NEAREST)
    entry: Entry = {
        "name": example.name,
        "label": example.label,
        "flags": finding.flags,
        "picture": _text(_picture(example.image, room - len(packed))),
        "region": np.round(finding.region, 4).tolist(),
        "mask": _text(packed),
        "maskSize": mask.size,
        "maskRegion": np.round(finding.mask_region, 5).tolist(),
        "places": {part: np.round(place, 2).tolist() for part, place in overlays.label_places(mask).items()},
    }
    if verdict := finding.verdict:
        rounded = {
            "probability": round(verdict.probability, 4),
            "leads": verdict.leads.astype(float).round(2).tolist(),
        }
        entry |= verdict._asdict() | rounded | {"decider": int(verdict.leads.argmax()) + 1}
    return entry


def _picture(photo: ImageFile, room: int) -> bytes:
    """The whole photo, as large as fits."""
    side = int(np.clip((room / _BYTES_PER_PIXEL) ** 0.5, _SMALLEST, _LARGEST))
    image = photo.decode(side // 3)
    while True:
        small = image.resize(fitted(image.size, side), Image.Resampling.BILINEAR)
        content = overlays.encoded(small, "WEBP", quality=75 if side == _LARGEST else 50)
        if len(content) <= room or side <= _SMALLEST:
            return content
        side = int(0.95 * max(small.size) * (room / len(content)) ** 0.5)


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()

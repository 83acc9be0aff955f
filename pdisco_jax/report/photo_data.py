"""The photos and masks that a report's script draws, within a budget of bytes."""

import base64
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from pdisco_jax.data.images.files import THREADS
from pdisco_jax.data.views import View
from pdisco_jax.masks.pixels import fitted, label_places
from pdisco_jax.report import overlays
from pdisco_jax.report.findings import Finding
from pdisco_jax.runtime.progress import progress_bar

_BUDGET = 31 * 10**6  # bytes of pictures and masks. Base 64 and the rest bring the file to under 50 MB
_LARGEST, _SMALLEST = 900, 96  # pixels
_BYTES_PER_PIXEL = 0.09  # of a square with the longer side, in a usual photo


def photo_data(findings: Sequence[Finding], view: View) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(THREADS) as pool:
        entries = pool.map(lambda finding: _entry(finding, view, _BUDGET // len(findings)), findings)
        return list(progress_bar(entries, "Drawing", len(findings), "photo", leave=False))


def _entry(finding: Finding, view: View, room: int) -> dict[str, Any]:
    example, mask = finding.example, finding.mask
    while len(runs := _runs(mask)) > room // 3 and mask.width > 16:
        mask = mask.resize((mask.width * 2 // 3,) * 2, Image.Resampling.NEAREST)
    entry = {
        "name": example.name,
        "label": example.label,
        "flags": finding.flags,
        "picture": _text(_picture(example.image, room - len(runs))),
        "region": np.round(view.region(example), 4).tolist(),
        "side": mask.width,
        "runs": _text(runs),
        "places": {part: np.round(place, 2).tolist() for part, place in label_places(mask).items()},
    }
    if verdict := finding.verdict:
        rounded = {
            "probability": round(verdict.probability, 4),
            "leads": verdict.leads.astype(float).round(2).tolist(),
        }
        entry |= verdict._asdict() | rounded | {"decider": int(verdict.leads.argmax()) + 1}
    return entry


def _picture(photo: Any, room: int) -> bytes:
    """The whole photo, as large as fits."""
    side = int(np.clip((room / _BYTES_PER_PIXEL) ** 0.5, _SMALLEST, _LARGEST))
    image = photo.decode(side // 3)
    while True:
        small = image.resize(fitted(image.size, side), Image.Resampling.BILINEAR)
        if (
            len(content := overlays.encoded(small, "WEBP", quality=75 if side == _LARGEST else 50)) <= room
            or side <= _SMALLEST
        ):
            return content
        side = int(0.95 * max(small.size) * (room / len(content)) ** 0.5)


def _runs(mask: Image.Image) -> bytes:
    """Pairs of a part and a length of up to 255, row by row."""
    values = np.asarray(mask).ravel()
    starts = np.union1d(np.flatnonzero(values[1:] != values[:-1]) + 1, np.arange(0, len(values), 255))
    return np.column_stack([values[starts], np.diff(starts, append=len(values))]).astype(np.uint8).tobytes()


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()

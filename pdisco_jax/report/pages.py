"""Renders a template as one HTML file that needs no network and runs no script."""

import base64
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath
from PIL import Image

from pdisco_jax.masks.colours import part_colours
from pdisco_jax.metrics.names import TITLES
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_curves
from pdisco_jax.report.findings import Findings
from pdisco_jax.runtime.escaping import valid_unicode
from pdisco_jax.runtime.files import absolute

REPORT_FILE = "report.html"


def render_report(
    run: epath.Path, scores: Mapping[str, Any], findings: Findings, names: Sequence[str]
) -> bytes:
    """`run` names the page, and holds the history of its curves if there is any."""
    title, curves = absolute(run).name, read_curves(run)
    pictured = [*findings.shown, *findings.mistakes]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # decoding large photos is most of the work
        decoded = pool.map(lambda x: overlays.tile_of(x.example, findings.framing), pictured)
        tiles = dict(zip(pictured, decoded, strict=True))
    shown = sorted(findings.shown, key=lambda finding: finding.example.label or 0)
    values = {"scores": scores, "findings": findings, "shown": shown, "names": names, "curves": curves}
    return render_page("report.html", title=title, num_parts=len(findings.area) - 1, tiles=tiles, **values)


def render_page(template: str, num_parts: int, **values: Any) -> bytes:
    import jinja2

    layout: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, **layout)
    environment.filters["inline"] = _inline
    colours = [f"#{bytes(colour).hex()}" for colour in part_colours(num_parts)]
    drawing = {"overlay": overlays.overlay, "spotlight": overlays.spotlight}
    page = environment.get_template(template).render(colours=colours, titles=TITLES, **drawing, **values)
    return valid_unicode(page).encode()


def _inline(image: Image.Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(overlays.encoded(image, "JPEG")).decode()

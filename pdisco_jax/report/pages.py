"""Renders a template as one HTML file that needs no network."""

import base64
import hashlib
import os
from importlib import resources
from typing import Any

from etils import epath
from PIL import Image

from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.metrics.names import SCORES
from pdisco_jax.metrics.state import GROUPS, Metrics, Scores
from pdisco_jax.pipeline.calibration import FLAGS
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_curves
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.photo_data import photo_data
from pdisco_jax.runtime.buckets import in_bucket
from pdisco_jax.runtime.escaping import valid_unicode
from pdisco_jax.runtime.files import absolute

REPORT_FILE = "report.html"
_SHARES_OF_PHOTOS = {"top1": "images", "top5": "images", "photos_lost": "masks"}  # and the key of their count


def render_report(
    model: epath.Path, run: epath.Path, scores: Metrics, errors: Scores, findings: Findings
) -> bytes:
    """`run` names the page, and holds the history of its curves if there is any."""
    explainer, shown = findings.explainer, findings.shown
    pictured = list(dict.fromkeys([*shown, *findings.suggested]))
    places = {finding: n for n, finding in enumerate(pictured)}
    parts = range(1, len(explainer.part_names) + 1)
    data = {
        "model": str(model) if in_bucket(model) else os.path.relpath(model),
        "parts": explainer.part_names,
        "colours": part_colours(len(parts)).tolist(),
        "classes": explainer.class_names,
        "flags": FLAGS,
        "scored": len(shown),
        "photos": photo_data(pictured),
        "galleries": [[places[finding] for finding in findings.gallery(part, 8)] for part in parts],
        "suggested": [places[finding] for finding in findings.suggested],
    }
    explained = [(finding, finding.explanation) for finding in shown if finding.explanation]
    script = resources.files(__package__).joinpath("templates/report.js").read_text("utf-8")
    return render_page(
        "report.html",
        len(parts),
        title=absolute(run).name,
        scores=scores,
        intervals=_intervals(scores, errors),
        findings=findings,
        explained=explained,
        curves=read_curves(run),
        data=data,
        wilson=wilson_interval,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render_page(template: str, num_parts: int, **values: object) -> bytes:
    import jinja2

    layout: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, **layout)
    environment.filters["inline"] = _inline
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    colours = [f"#{bytes(colour).hex()}" for colour in part_colours(num_parts)]
    page = environment.get_template(template).render(
        colours=colours, meanings=SCORES, overlay=overlays.overlay, **values
    )
    return valid_unicode(page).encode()


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% interval of a share in percent, which has a width even where every answer was right."""
    from scipy.stats import binomtest

    low, high = binomtest(round(share * count / 100), count).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def _intervals(scores: Metrics, errors: Scores) -> dict[str, tuple[float, float]]:
    from scipy.special import stdtrit

    reach = stdtrit(max(min(GROUPS, scores["images"]) - 1, 1), 0.975)  # Student's t
    usual = {key: (scores[key] - reach * x, scores[key] + reach * x) for key, x in errors.items()}
    shares = {
        key: wilson_interval(scores[key], scores[x]) for key, x in _SHARES_OF_PHOTOS.items() if key in scores
    }
    return {
        key: (max(low, min(scores[key], 0)), min(high, 100)) for key, (low, high) in usual.items()
    } | shares


def _inline(image: Image.Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(overlays.encoded(image, "JPEG")).decode()

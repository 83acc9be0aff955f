"""The model card: a README that says what a shared model is. It names no photo and no path."""

import json
from collections.abc import Mapping
from typing import Any

from pdisco_jax.metrics.names import SCORES
from pdisco_jax.runtime.errors import some_of
from pdisco_jax.runtime.escaping import markdown_text
from pdisco_jax.weights.model import Model

_DINOV3 = "dinov3-license"
_DINOV3_LINK = "https://ai.meta.com/resources/models-and-libraries/dinov3-license"


def model_card(model: Model, scores: Mapping[str, Any] | None = None) -> str:
    spec, classes = model.backbone, model.class_names or ()
    front: dict[str, Any] = {
        "library_name": "pdisco_jax",
        "pipeline_tag": "image-segmentation",
        "tags": ["part-discovery"],
    }
    front |= {"base_model": spec.origin.partition("@")[0]} if spec.origin else {}
    terms = (
        f"Its licence, {markdown_text(spec.licence)}, covers those weights."
        if spec.licence
        else "Its licence is not recorded: look it up before you share this."
    )
    if spec.licence == _DINOV3:
        front |= {"license": "other", "license_name": _DINOV3, "license_link": _DINOV3_LINK}
        terms += f" [That licence]({_DINOV3_LINK}) must travel with every copy of this folder."
    data = f"{len(model.trained_on)} photos" if model.trained_on else "photos that are not recorded"
    data += f" of {len(classes)} classes: {some_of(classes, 50)}" if classes else ""
    lines = [
        *("---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---", ""),
        f"# A model of {len(model.part_names)} parts",
        "",
        f"It finds an object's parts{', and classifies by them' * model.classifies}. The method is "
        f"{markdown_text(model.method)}, at {spec.image_size} pixels.",
        *(
            "",
            "```python",
            "import pdisco_jax",
            "",
            'pdisco_jax.load("THIS_FOLDER_OR_ID").predict("photo.jpg")',
            "```",
        ),
        *(
            "",
            "## Parts",
            "",
            *(f"{n}. {markdown_text(name)}" for n, name in enumerate(model.part_names, start=1)),
        ),
        *(
            "",
            "## Data",
            "",
            markdown_text(f"It was trained on {data}. On other subjects its answers mean little."),
        ),
        *("", "## Scores", "", *_scores(scores)),
        *(
            "",
            "## Backbone",
            "",
            "This folder holds a copy of "
            f"{markdown_text(spec.origin or 'a backbone that was given as a file')}. {terms}",
        ),
    ]
    return "\n".join(lines) + "\n"


def _scores(scores: Mapping[str, Any] | None) -> list[str]:
    if not scores:
        return ["None are recorded for this form of the model. `pdisco evaluate` gives them."]
    rows = [f"| {x.title} | {scores[key]:.2f} | {x.meaning} |" for key, x in SCORES.items() if key in scores]
    return [
        f"On {scores['images']} {scores['split']} photos:",
        "",
        "| score | value | meaning |",
        "|---|---|---|",
        *rows,
    ]

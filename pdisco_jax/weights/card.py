"""The model card: a README that says what a shared model is. It names no photo and no path."""

import json
from collections.abc import Mapping
from typing import Any

from pdisco_jax.metrics.names import SCORES
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import some_of
from pdisco_jax.runtime.escaping import markdown_text

_DINOV3 = "dinov3-license"
_DINOV3_LINK = "https://ai.meta.com/resources/models-and-libraries/dinov3-license"


def model_card(model: PartModel, scores: Mapping[str, Any] | None = None) -> str:
    spec, classes = model.network.spec, model.class_names or ()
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
    front_matter = "\n".join(f"{key}: {json.dumps(value)}" for key, value in front.items())
    parts = "\n".join(f"{n}. {markdown_text(name)}" for n, name in enumerate(model.part_names, start=1))
    task = "It finds an object's parts" + (", and classifies by them" if model.network.classifies else "")
    backbone = markdown_text(spec.origin or "a backbone that was given as a file")
    paragraphs = [
        f"---\n{front_matter}\n---",
        f"# A model of {model.num_parts} parts",
        f"{task}. The method is {markdown_text(model.method)}, at {spec.image_size} pixels.",
        '```python\nimport pdisco_jax\n\npdisco_jax.load("THIS_FOLDER_OR_ID").predict("photo.jpg")\n```',
        "## Parts",
        parts,
        "## Data",
        markdown_text(f"It was trained on {data}. On other subjects its answers mean little."),
        "## Scores",
        "\n".join(_scores(scores)),
        "## Backbone",
        f"This folder holds a copy of {backbone}. {terms}",
    ]
    return "\n\n".join(paragraphs) + "\n"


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

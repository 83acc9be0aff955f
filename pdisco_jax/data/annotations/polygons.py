"""Masks from COCO's and LabelMe's annotations, and to COCO's. Of overlapping shapes the smaller is on top."""

import base64
import collections
import functools
import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from pdisco_jax.data.images.files import MAX_PIXELS
from pdisco_jax.runtime.errors import UserError

RESERVED = {"background": 0, "_background_": 0, "__background__": 0, "__ignore__": 255}

Json = dict[str, Any]
Shape = tuple[int, Callable[[int, int], np.ndarray]]  # a value, and its region at a height and width


class Numbers(dict[str, int]):
    """A mask value for each category's name, so that files which number them differently agree."""

    def __missing__(self, name: str) -> int:
        if (number := RESERVED.get(name.lower(), len(self) + 1)) > 254 and name.lower() not in RESERVED:
            raise UserError("The masks have over 254 categories. Merge some.")
        return number if name.lower() in RESERVED else self.setdefault(name, number)


def from_coco(
    coco: Json, path: epath.Path, numbers: Numbers
) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    """Each annotated image's name and mask. One with no annotations is taken as not yet drawn."""
    try:
        values, shapes = (
            {x["id"]: numbers[x["name"]] for x in coco["categories"]},
            collections.defaultdict(list),
        )
        for x in coco["annotations"]:
            if x.get("segmentation"):
                region = functools.partial(coco_region, x["segmentation"])
                shapes[x["image_id"]].append((values[x["category_id"]], region))
        listed = [(x["file_name"], shapes[x["id"]], x["height"], x["width"]) for x in coco["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a whole COCO file ({error!r}). Export it again.") from error
    for name, drawn, *size in listed:
        if drawn:  # The file's own name tells splits apart, as in train.json.
            yield f"{path.stem}/{name}", functools.partial(_drawn, drawn, size, path)


def from_labelme(file: Json, path: epath.Path, numbers: Numbers) -> Callable[[], np.ndarray]:
    try:
        shapes: list[Shape] = [
            (numbers[x["label"]], functools.partial(_labelme_region, x)) for x in file["shapes"]
        ]
        return functools.partial(_drawn, shapes, (file["imageHeight"], file["imageWidth"]), path)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a whole LabelMe file ({error!r}). Save it again.") from error


def coco_region(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Polygons, or run lengths in either of their forms."""
    from pycocotools import mask

    if isinstance(segmentation, dict):
        if list(map(int, segmentation["size"])) != [height, width]:
            raise ValueError("its run lengths are for another size")
        is_plain = isinstance(segmentation["counts"], list)
        runs = segmentation | {"size": [height, width]}  # some tools write 100.0
        return mask.decode(mask.frPyObjects(runs, height, width) if is_plain else runs) > 0
    # pycocotools crashes on a polygon of two points.
    if not (polygons := [polygon for polygon in segmentation if len(polygon) >= 6]):
        return np.zeros((height, width), bool)
    return mask.decode(mask.merge(mask.frPyObjects(polygons, height, width))) > 0


def _labelme_region(shape: Json, height: int, width: int) -> np.ndarray:
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float).reshape(-1, 2)
    if kind == "rectangle":
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        points = np.array([left, top, right, top, right, bottom, left, bottom])
    if kind in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        return coco_region([points.ravel().tolist()], height, width)
    canvas = Image.new("1", (width, height))  # points and lines have no area, and leave it empty
    if kind == "circle":
        ImageDraw.Draw(canvas).circle(points[0].tolist(), math.dist(*points), fill=1)
    if kind == "mask":
        patch = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")) > 0
        canvas.paste(Image.fromarray(patch), (int(points[0, 0]), int(points[0, 1])))
    return np.asarray(canvas, np.uint8) > 0


def _drawn(shapes: Sequence[Shape], size: Sequence[Any], path: epath.Path) -> np.ndarray:
    try:
        height, width = map(int, size)
        if not 0 < height * width <= MAX_PIXELS:
            raise ValueError(f"its size is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels")
        mask, smallest = np.zeros((height, width), np.uint8), np.full((height, width), MAX_PIXELS, np.int32)
        for value, region in shapes:
            area = np.count_nonzero(inside := region(height, width))
            on_top = inside & (smallest >= area)
            mask[on_top], smallest[on_top] = value, area
    except Exception as error:  # pycocotools raises plain Exceptions.
        raise UserError(f"Cannot draw a mask from {path} ({error}). Export it again.") from error
    return mask


def run_lengths(mask: np.ndarray) -> dict[int, Json]:
    """Each part that a mask shows, as COCO's `segmentation`, `area` and `bbox`."""
    from pycocotools import mask as coco

    image, parts = Image.fromarray(mask), {}
    by_column = np.asarray(image.transpose(Image.Transpose.TRANSPOSE)).T  # the order that COCO counts in
    for part in [value for value, count in enumerate(image.histogram()) if value and count]:
        runs = coco.encode((by_column == part).view(np.uint8))
        segmentation = {"size": runs["size"], "counts": runs["counts"].decode()}
        parts[part] = {
            "segmentation": segmentation,
            "area": int(coco.area(runs)),
            "bbox": coco.toBbox(runs).tolist(),
        }
    return parts

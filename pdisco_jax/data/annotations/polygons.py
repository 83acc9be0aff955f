"""Masks from COCO's and LabelMe's annotations, and to COCO's. Of overlapping shapes the smaller is on top."""

import base64
import collections
import functools
import io
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from pdisco_jax.data.annotations.mask_values import UNLABELLED, Reader
from pdisco_jax.data.images.files import MAX_PIXELS
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import tidy_text

log = logging.getLogger(__name__)

RESERVED = {"background": 0, "_background_": 0, "__background__": 0, "__ignore__": UNLABELLED}
_CORNERED = ("polygon", "rectangle", "oriented_rectangle", "rotation")  # LabelMe's shapes that are polygons

Json = dict[str, Any]
Shape = tuple[int, Callable[[int, int], np.ndarray]]  # a value, and its region at a height and width


class Numbers(dict[str, int]):
    """A mask value for each category's name, so that files which number them differently agree.

    Names that differ only in letter case, in spaces or in how accents are stored are one category.
    """

    def __missing__(self, name: str) -> int:
        spelling = tidy_text(name).casefold()
        known = RESERVED | {tidy_text(other).casefold(): number for other, number in self.items()}
        if spelling in known:
            return known[spelling]
        if len(self) == 254:
            raise UserError("The masks have over 254 categories. Merge some.")
        return self.setdefault(tidy_text(name), len(self) + 1)


def from_coco(coco: Json, path: epath.Path, numbers: Numbers) -> Iterator[tuple[str, Reader, bool]]:
    """Each image's name, its mask, and whether it has any shapes."""
    try:
        names = {category["id"]: category["name"] for category in coco["categories"]}
        _require_drawable(coco["annotations"], names, path)
        used = {annotation["category_id"] for annotation in coco["annotations"]}
        # Roboflow lists the project's name too, as the others' supercategory.
        roots = {x.get("supercategory") for x in coco["categories"] if x.get("supercategory") != x["name"]}
        values = {key: numbers[name] for key, name in names.items() if key in used or name not in roots}
        shapes = collections.defaultdict(list)
        for annotation in coco["annotations"]:
            region = functools.partial(coco_region, annotation["segmentation"])
            shapes[annotation["image_id"]].append((values[annotation["category_id"]], region))
        listed = [(x["file_name"], shapes[x["id"]], (x["height"], x["width"])) for x in coco["images"]]
        unlisted = shapes.keys() - {image["id"] for image in coco["images"]}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a whole COCO file ({error!r}). Export it again.") from error
    if unlisted:
        ids = some_of(map(repr, unlisted), 3)
        raise UserError(f"{path} has annotations of images that it does not list: {ids}. Export it again.")
    for name, drawn, size in listed:
        yield name, functools.partial(_drawn, drawn, size, path), bool(drawn)


def _require_drawable(annotations: Sequence[Json], names: dict[Any, str], path: epath.Path) -> None:
    if unnamed := [x for x in annotations if x.get("category_id") not in names]:
        raise UserError(
            f"{len(unnamed)} annotations in {path} have no category, such as one of image "
            f"{unnamed[0]['image_id']}. Give each shape a category, and export it again."
        )
    if boxes := [names[x["category_id"]] for x in annotations if not x.get("segmentation")]:
        raise UserError(
            f"{len(boxes)} annotations in {path} have a box or keypoints and no outline: "
            f"{some_of(set(boxes))}. Draw them as polygons or masks, or remove them."
        )
    polygons = [x["segmentation"] for x in annotations if isinstance(x["segmentation"], list)]
    if lines := sum(len(polygon) < 6 for each in polygons for polygon in _as_polygons(each)):
        log.warning("Passing over %d polygons in %s that have under three points.", lines, path)


def from_labelme(file: Json, path: epath.Path, numbers: Numbers) -> Reader:
    try:
        for shape in file["shapes"]:
            if (kind := shape.get("shape_type") or "polygon") not in (*_CORNERED, "circle", "mask"):
                raise UserError(
                    f"In {path}, {shape['label']} is a {kind}, which cannot be filled. "
                    "Draw it as a polygon, or remove it."
                )
        shapes: list[Shape] = [
            (numbers[x["label"]], functools.partial(_labelme_region, x)) for x in file["shapes"]
        ]
        return functools.partial(_drawn, shapes, (file["imageHeight"], file["imageWidth"]), path)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a whole LabelMe file ({error!r}). Save it again.") from error


def _as_polygons(segmentation: list[Any]) -> list[list[float]]:
    """Some tools leave out the list round a single polygon."""
    return [segmentation] if segmentation and isinstance(segmentation[0], int | float) else segmentation


def coco_region(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Polygons, or run lengths in either of their forms."""
    from pycocotools import mask

    if isinstance(segmentation, dict):
        if list(map(int, segmentation["size"])) != [height, width]:
            is_turned = list(map(int, segmentation["size"])) == [width, height]
            other = "the photo turned, as by its EXIF rotation" if is_turned else "another size"
            raise ValueError(f"its run lengths are for {other}")
        is_plain = isinstance(segmentation["counts"], list)
        if is_plain and sum(segmentation["counts"]) != height * width:
            raise ValueError("its run lengths do not add up to its size")
        runs = segmentation | {"size": [height, width]}  # some tools write 100.0
        return mask.decode(mask.frPyObjects(runs, height, width) if is_plain else runs) > 0
    # pycocotools crashes on a polygon of two points.
    if not (polygons := [polygon for polygon in _as_polygons(segmentation) if len(polygon) >= 6]):
        return np.zeros((height, width), bool)
    return mask.decode(mask.merge(mask.frPyObjects(polygons, height, width))) > 0


def _labelme_region(shape: Json, height: int, width: int) -> np.ndarray:
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float).reshape(-1, 2)
    if kind == "rectangle":
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        points = np.array([left, top, right, top, right, bottom, left, bottom])
    if kind in _CORNERED:
        return coco_region([points.ravel().tolist()], height, width)
    canvas = Image.new("1", (width, height))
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

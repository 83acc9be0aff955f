"""The runner's route as one function of arrays, for export: from photos of any one size to masks.

It calls the runner's own geometry and mask rule. It restates only what cannot be traced: Pillow's resizing,
as matmuls, and Python's loops over tiles and windows, whose number depends on the photos' shape.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from pdisco_jax.data import crops
from pdisco_jax.data.dataset import WHOLE_PHOTO
from pdisco_jax.data.images.photos import MAX_ASPECT
from pdisco_jax.masks import upsampling
from pdisco_jax.masks.localizer import object_region, tile_count
from pdisco_jax.masks.pixels import FINEST, assign_parts, whole_pixels
from pdisco_jax.methods.head import FULL, Maps, Outputs
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.resampling import linear_weights

Photos = Float[Array, "batch height width 3"]
Boxes = Float[Array, "batch 4"]  # left, top, right and bottom, in pixels
Masks = UInt8[Array, "batch height width"]
Places = Float[Array, "batch pixels"]  # where a photo's rows or columns lie on a grid of maps


def predict_photos(model: PartModel, pixels: UInt8[Array, "batch height width 3"]) -> dict[str, Array]:
    """What `predict` gives: `masks`, `part_maps` and `boxes`, and any `probabilities` and `part_logits`."""
    photos = pixels.astype(jnp.float32)
    if model.localizer is None and model.network.framing == "centre":
        boxes, outputs, masks = _slide(model, photos)
    else:
        boxes = (
            _localize(model, photos) if model.localizer else _as_boxes(photos, jnp.array(WHOLE_PHOTO, float))
        )
        outputs = _segment(model, photos, boxes)
        masks = _draw(outputs.maps, photos, whole_pixels(boxes), is_refined=model.refiner is not None)
    named = {"boxes": boxes, "masks": masks, "part_maps": outputs.maps}
    if outputs.logits is not None and outputs.part_logits is not None:
        named["probabilities"] = jax.nn.softmax(outputs.logits / model.calibration.temperature)
        named["part_logits"] = outputs.part_logits
    return named


def _localize(model: PartModel, photos: Photos) -> Boxes:
    """Each photo's object. Tiles are joined down the rows, so a wide photo's scores are transposed."""
    grid = model.network.spec.grid
    longer, shorter, is_wide = _shape(photos)
    count = jnp.asarray(tile_count(longer, shorter, jnp))
    rows = jnp.arange(int(tile_count(MAX_ASPECT, 1)) * grid)

    def add_tile(tile: Array, joined: Array) -> Array:
        boxes = _span(photos, tile / count, (tile + 1) / count)
        scores = programs.localize(model, {"image": _resize(photos, boxes, model.network.view.size)})
        placing = (rows[:, None] == tile * grid + jnp.arange(grid)).astype(jnp.float32)
        return joined + jnp.matmul(placing, jnp.where(is_wide, scores.mT, scores), precision=FULL)

    empty = jnp.zeros((photos.shape[0], len(rows), grid))
    joined = _repeat(count, add_tile, empty)
    regions = jax.vmap(lambda scores: object_region(scores, count * grid, grid))(joined)
    left, top, right, bottom = (regions[:, n] for n in range(4))
    return _as_boxes(photos, jnp.where(is_wide, jnp.stack([top, left, bottom, right], axis=1), regions))


def _slide(model: PartModel, photos: Photos) -> tuple[Boxes, Outputs, Masks]:
    """As `SlidingCrop`: the centre square's box and outputs, and the mask of the windows' blended maps."""
    side, grid = model.network.view.size, model.map_side
    longer, shorter, is_wide = _shape(photos)
    resized = side * longer.astype(jnp.int32) // shorter.astype(jnp.int32)
    # These two are looked up, since float32 would round some of their ties the other way.
    slacks = np.arange((MAX_ASPECT - 1) * side + 1)
    tables = np.stack([crops.window_steps(slacks, side), crops.joined_rows(slacks, side, grid)])
    length, slack = resized.astype(jnp.float32), (resized - side).astype(jnp.float32)
    looked_up = jnp.sum(tables.astype(np.float32) * (slacks.astype(np.float32) == slack), axis=1)
    steps, used_rows = looked_up[0], looked_up[1]
    rows = jnp.arange(MAX_ASPECT * grid, dtype=jnp.float32)

    def add_window(window: Array, carried: tuple[Array, Array, Outputs]) -> tuple[Array, Array, Outputs]:
        blended, totals, first = carried
        start = crops.window_starts(window, steps, slack)
        outputs = _segment(model, photos, _span(photos, start / length, (start + side) / length))
        weights = crops.blending_weights(((rows + 0.5) / used_rows * length - start) / side, grid)
        maps = jnp.where(is_wide, outputs.maps.swapaxes(1, 2), outputs.maps)
        blended += jnp.einsum("ry,byxk->brxk", weights, maps, precision=FULL)
        first = jax.tree.map(lambda new, old: jnp.where(window == 0, new, old), outputs, first)
        return blended, totals + weights.sum(axis=1), first

    centre = crops.window_starts(jnp.float32(0), steps, slack)
    boxes = _span(photos, centre / length, (centre + side) / length)
    no_outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda *x: _segment(model, *x), photos, boxes))
    empty = (
        jnp.zeros((photos.shape[0], len(rows), grid, model.num_parts + 1)),
        jnp.zeros(len(rows)),
        no_outputs,
    )
    blended, totals, outputs = _repeat(1 + 2 * steps, add_window, empty)
    blended /= jnp.maximum(totals, 1e-9)[:, None, None]

    def places(axis: int, count: Array | int) -> Places:
        shares = _as_drawn(_pixel_centres(photos, axis), _length(photos, axis), longer)
        return jnp.minimum(shares * count - 0.5, count - 1)

    if_wide = _interpolate(blended.swapaxes(1, 2), places(1, grid), places(0, used_rows))
    if_tall = _interpolate(blended, places(1, used_rows), places(0, grid))
    return boxes, outputs, assign_parts(jnp.where(is_wide, if_wide, if_tall), is_refined=False)


def _repeat[Carried](count: Array, step: Callable[[Array, Carried], Carried], carried: Carried) -> Carried:
    """A `fori_loop` from 0, in floats. The ONNX converter takes a traced count only in a `while_loop`."""
    start = jnp.float32(0), carried
    return jax.lax.while_loop(lambda x: x[0] < count, lambda x: (x[0] + 1, step(*x)), start)[1]


def _segment(model: PartModel, photos: Photos, boxes: Boxes) -> Outputs:
    """The model's outputs that an export gives, for a box of each photo."""
    outputs = programs.segment(model, {"image": _resize(photos, boxes, model.network.view.size)})
    return Outputs(outputs.maps, outputs.embeddings, outputs.part_logits, outputs.logits)


def _draw(maps: Maps, photos: Photos, boxes: Boxes, is_refined: bool) -> Masks:
    """As `draw_parts`, for maps that cover these boxes. Outside its box, a photo is background."""
    side = maps.shape[1]

    def places(axis: int) -> Places:
        start, end = boxes[:, axis, None], boxes[:, axis + 2, None]
        return (_pixel_centres(photos, axis) - start) / (end - start) * side - 0.5

    def places_of_parts(axis: int) -> Places:
        width, height = (boxes[:, n + 2, None] - boxes[:, n, None] for n in (0, 1))
        centres = _pixel_centres(photos, axis) - boxes[:, axis, None]
        return _as_drawn(centres, height if axis else width, jnp.maximum(width, height)) * side - 0.5

    rows, columns = places(1), places(0)
    foreground = _upsample_foreground(1 - maps[..., -1], photos, boxes, rows, columns) if is_refined else None
    masks = assign_parts(_interpolate(maps, places_of_parts(1), places_of_parts(0)), is_refined, foreground)
    in_rows, in_columns = (jnp.abs(x + 0.5 - side / 2) < side / 2 for x in (rows, columns))
    return jnp.where(in_rows[:, :, None] & in_columns[:, None], masks.astype(jnp.int32), 0).astype(jnp.uint8)


def _as_drawn(centres: Places, length: Array, longer: Array) -> Places:
    """Pixels' centres as shares of a side. `draw_parts` labels a large box at `FINEST`, and enlarges."""
    cells = jnp.maximum(jnp.round(length * jnp.minimum(FINEST / longer, 1)), 1)
    return (jnp.floor(centres * cells / length) + 0.5) / cells


def _upsample_foreground(
    foreground: Float[Array, "batch side side"], photos: Photos, boxes: Boxes, rows: Places, columns: Places
) -> Bool[Array, "batch height width"]:
    """As `upsample_foreground`."""
    side, inside = foreground.shape[1], foreground > 0.5
    colours = _resize(photos, boxes, side, is_smooth=False)
    coarse = jnp.concatenate([colours, 2 * foreground[..., None] - 1], axis=-1)

    def read(rows: Array, columns: Array) -> Array:
        return jnp.moveaxis(_interpolate(coarse, rows[:, :, 0], columns[:, 0]), 1, 0)

    fine = jnp.moveaxis(photos, -1, 0)
    voted = upsampling.is_voted_inside(read, side, rows[:, :, None], columns[:, None], fine)
    verdicts = jnp.stack([jax.vmap(upsampling.is_on_edge)(inside), inside], axis=-1).astype(jnp.float32)
    nearest = _interpolate(verdicts, jnp.floor(rows + 0.5), jnp.floor(columns + 0.5))
    is_on_edge, is_inside = nearest[:, 0] > 0.5, nearest[:, 1] > 0.5
    return (is_on_edge & voted) | (~is_on_edge & is_inside)


def _interpolate(values: Maps, rows: Places, columns: Places) -> Float[Array, "batch channels height width"]:
    down, across = linear_weights(rows, values.shape[1]), linear_weights(columns, values.shape[2])
    lowered = jnp.einsum("bhy,byxk->bkhx", down, values, precision=FULL)
    return jnp.einsum("bkhx,bwx->bkhw", lowered, across, precision=FULL)


def _resize(
    photos: Photos, boxes: Boxes, side: int, is_smooth: bool = True
) -> Float[Array, "batch side side 3"]:
    """Pillow's resizing of each box, with its bilinear filter or else its box filter."""

    def weights(axis: int) -> Float[Array, "batch side pixels"]:
        start, end = boxes[:, axis, None, None], boxes[:, axis + 2, None, None]
        step = (end - start) / side
        centres = start + (jnp.arange(side)[:, None] + 0.5) * step
        distances = jnp.abs(_pixel_centres(photos, axis)[:, None] - centres) / jnp.maximum(step, 1)
        taps = jnp.maximum(1 - distances, 0) if is_smooth else (distances <= 0.5).astype(jnp.float32)
        return taps / jnp.maximum(taps.sum(axis=2, keepdims=True), 1e-6)

    # Pillow rounds to bytes after each axis, with halves up.
    narrowed = jnp.floor(jnp.einsum("bxw,bhwc->bhxc", weights(0), photos, precision=FULL) + 0.5)
    return jnp.floor(jnp.einsum("byh,bhxc->byxc", weights(1), narrowed, precision=FULL) + 0.5)


def _span(photos: Photos, start: Array, end: Array) -> Boxes:
    """The box between two shares of the longer side."""
    zero, one = jnp.float32(0), jnp.float32(1)
    is_wide = _shape(photos)[2]
    return _as_boxes(
        photos, jnp.where(is_wide, jnp.stack([start, zero, end, one]), jnp.stack([zero, start, one, end]))
    )


def _as_boxes(photos: Photos, regions: Float[Array, "*batch 4"]) -> Boxes:
    width, height = _length(photos, 0), _length(photos, 1)
    return jnp.broadcast_to(regions * jnp.stack([width, height, width, height]), (photos.shape[0], 4))


def _shape(photos: Photos) -> tuple[Array, Array, Array]:
    """The longer side, the shorter one, and whether the longer is the width."""
    width, height = _length(photos, 0), _length(photos, 1)
    return jnp.maximum(width, height), jnp.minimum(width, height), width > height


def _length(photos: Photos, axis: int) -> Float[Array, ""]:
    """The width for axis 0, or the height for 1, as a value. Converters cannot compute with a shape."""
    return _pixel_centres(photos, axis).max() + 0.5


def _pixel_centres(photos: Photos, axis: int) -> Places:
    """The pixels' x for axis 0, or their y for 1."""
    return jnp.cumsum(jnp.ones_like(photos[:, :, 0, 0] if axis else photos[:, 0, :, 0]), axis=1) - 0.5

"""Compares a photo's result with its annotations, on the devices, in the frame that the papers score in."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pdisco_jax.data.batches import Batch
from pdisco_jax.data.views import View
from pdisco_jax.masks.pixels import label_pixels
from pdisco_jax.methods.head import Maps
from pdisco_jax.metrics import activations as peaks
from pdisco_jax.metrics.agreement import Agreement, ForegroundIoU
from pdisco_jax.metrics.classification import Accuracy, ConceptAccuracy
from pdisco_jax.metrics.entropy import MapEntropy
from pdisco_jax.metrics.keypoints import Landmarks
from pdisco_jax.metrics.state import State
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import FoundObject, PhotoResult
from pdisco_jax.runtime.batching import Row
from pdisco_jax.runtime.resampling import by_patch, linear_weights


def landmarks_row(result: PhotoResult, view: View) -> Row:
    """A photo's maps, with their place and any keypoints and box in the view's frame."""
    example, frame = result.example, view.frame(result.example)
    row: Row = {"maps": result.main.maps[0]}
    if example.region and (example.keypoints is not None or example.foreground or example.part_labels):
        corners = np.reshape(example.region, (2, 2)) * example.image.size()
        row["region"] = frame.keypoints(np.column_stack([corners, [1, 1]]))[:, :2].ravel()
    if example.keypoints is not None:
        row["keypoints"] = frame.keypoints(example.keypoints)
    if example.keypoints is not None and example.box is not None:
        row["box"] = frame.box(example.box)
    return row


def measuring_row(
    result: PhotoResult, noisy: PhotoResult | None, view: View, concepts: np.ndarray | None
) -> Row:
    """All that `measure_photos` reads of one photo.

    Args:
      result: the photo's.
      noisy: its result under noise, if stability is scored.
      view: the model's.
      concepts: which class has which of the model's concepts, if that is known.
    """
    example, outputs = result.example, result.main.outputs
    row = landmarks_row(result, view)
    if example.foreground:
        row["foreground"] = view.frame(example).mask(example.foreground())
    if example.part_labels:
        row["part_labels"] = view.frame(example).mask(example.part_labels())
    if example.label is not None:
        row["label"] = np.int32(example.label)
        if outputs.logits is not None:
            row["logits"] = outputs.logits
        if concepts is not None and outputs.concepts is not None:
            row |= {"concepts": outputs.concepts, "true_concepts": concepts[example.label]}
    if outputs.activations is not None:
        row["activations"] = _activations(result.main, is_pasted="region" in row)
    if noisy:
        row["noisy_activations"] = _activations(noisy.main, is_pasted="region" in row)
    return row


def _activations(found: FoundObject, is_pasted: bool) -> Float[np.ndarray, "side side parts"]:
    """The true class's activations, which alone are told the label. A head that has none gives its maps."""
    activations = (found.outputs.of_true_class or found.outputs).activations
    if activations is None:
        return found.maps[0, ..., :-1]
    # Outside a pasted crop they are 0, which must not exceed any value inside.
    return np.asarray(activations - activations.min(axis=(0, 1)) if is_pasted else activations)


def find_landmarks(model: PartModel, batch: Batch) -> Landmarks:
    """The program from rows of `landmarks_row` to each photo's parts' centroids and keypoints."""
    side = model.network.view.size
    return Landmarks.of(_maps_in_frame(batch, side), batch["keypoints"], batch["box"], side)


def measure_photos(
    model: PartModel, batch: Batch, *, num_classes: int, num_part_labels: int, scores_activations: bool
) -> tuple[dict[str, State], Landmarks | None]:
    """The program from rows of `measuring_row` to each photo's own metric states, and any landmarks.

    Args:
      model: only its shapes are read.
      batch: the rows.
      num_classes: of the data.
      num_part_labels: of its masks of parts.
      scores_activations: whether to take the four scores of part prototypes.
    """
    side, parts, is_refined = model.network.view.size, model.num_parts, model.refiner is not None

    def states_of(photo: Batch) -> dict[str, State]:
        maps = _maps_in_frame(photo, side)
        found = label_pixels(maps, (side, side), is_refined)
        states: dict[str, State] = {"entropy": MapEntropy.of(maps)}
        if "logits" in photo:
            states["accuracy"] = Accuracy.of(photo["logits"], photo["label"])
        if "concepts" in photo:
            states["concepts"] = ConceptAccuracy.of(photo["concepts"], photo["true_concepts"])
        if "keypoints" in photo:
            states["agreement"] = Agreement.at_keypoints(found, photo["keypoints"], parts)
        if "part_labels" in photo:
            states["agreement"] = Agreement.on_masks(found, photo["part_labels"], parts, num_part_labels)
        if "foreground" in photo:  # The authors align the corners for this score alone.
            aligned = label_pixels(maps, (side, side), is_refined, align_corners=True)
            states["foreground"] = ForegroundIoU.of(aligned, photo["foreground"])
        if scores_activations:
            states |= _activation_states(photo, side, model.network.spec.grid, num_classes)
        return states

    batches_of_one = jax.tree.map(lambda x: x[:, None], batch)  # A state sums over its batch.
    return jax.vmap(states_of)(batches_of_one), find_landmarks(model, batch) if "box" in batch else None


def _activation_states(batch: Batch, side: int, grid: int, num_classes: int) -> dict[str, State]:
    def on_the_grid(values: Maps) -> Maps:
        return by_patch(
            paste_into_frame(values, batch["region"], side) if "region" in batch else values, grid
        )

    activations = on_the_grid(batch.get("activations", batch["maps"][..., :-1]))
    states: dict[str, State] = {}
    if "keypoints" in batch:
        keypoints = batch["keypoints"]
        is_class = jax.nn.one_hot(batch.get("label", jnp.zeros(1, int)), max(num_classes, 1), dtype=bool)
        hits = peaks.keypoints_hit(activations, keypoints, side)
        states["consistency"] = peaks.Consistency.of(hits, keypoints, is_class)
        if "noisy_activations" in batch:
            noisy_hits = peaks.keypoints_hit(on_the_grid(batch["noisy_activations"]), keypoints, side)
            states["stability"] = peaks.Stability.of(hits, noisy_hits, is_class)
    if activations.shape[-1] > 1:
        states["distinctiveness"] = peaks.Distinctiveness.of(activations)
    if "foreground" in batch:
        states["comprehensiveness"] = peaks.Comprehensiveness.of(activations, batch["foreground"])
    return states


def _maps_in_frame(batch: Batch, side: int) -> Maps:
    if "region" not in batch:
        return batch["maps"]
    parts = paste_into_frame(batch["maps"][..., :-1], batch["region"], side)
    return jnp.concatenate([parts, jnp.maximum(1 - parts.sum(axis=-1, keepdims=True), 0)], axis=-1)


def paste_into_frame(values: Maps, boxes: Float[Array, "batch 4"], side: int) -> Maps:
    """A crop's values in a frame where it has these left, top, right and bottom edges. The rest is 0."""

    def weights(start: Array, end: Array) -> Array:
        places = (jnp.arange(side) + 0.5 - start[:, None]) / jnp.maximum(end - start, 1e-3)[:, None]
        is_inside = jnp.abs(places - 0.5) <= 0.5
        return linear_weights(places * values.shape[1] - 0.5, values.shape[1]) * is_inside[..., None]

    left, top, right, bottom = boxes.T
    down, across = weights(top, bottom), weights(left, right)
    return jnp.einsum("byh,bhwk,bxw->byxk", down, values, across, precision="highest")

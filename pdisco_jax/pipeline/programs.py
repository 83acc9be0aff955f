"""What the runner compiles: pure functions of a model and a batch of rows."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from pdisco_jax.data.batches import Batch
from pdisco_jax.data.views import UNNORMALISED
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Inputs, Network
from pdisco_jax.metrics.activations import perturbed
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.batching import Program
from pdisco_jax.runtime.rng import image_keys, random_key


class Segmented(NamedTuple):
    predicted: Outputs
    of_true_class: Outputs | None = None  # where each class has its own parts, and the label is known


CropPass = Program[PartModel, Segmented]


def localize(model: PartModel, batch: Batch) -> Float[Array, "batch grid grid"]:
    """The first pass: foreground scores in tiles of whole photos."""
    return model.localize(model.network.inputs_of(batch))


def segment(model: PartModel, batch: Batch) -> Segmented:
    """The crop pass: `PartModel.segment`, with the true class's outputs too from the same features."""
    network, crops = model.network, noisy_inputs(model.network, batch)
    grids = network.grids(model.params, crops)
    predicted = model.postprocess(crops, grids, network.apply_head(model.params, grids.tokens))
    if network.head.parts_per_class and "label" in batch:
        return Segmented(predicted, network.apply_head(model.params, grids.tokens, batch["label"]))
    return Segmented(predicted)


def summarise(model: PartModel, batch: Batch) -> Segmented:
    """`segment` with empty maps, so that the compiler leaves out the CRF."""
    predicted = segment(model, batch).predicted
    return Segmented(predicted._replace(maps=predicted.maps[:, :0, :0]))


def noisy_inputs(network: Network, batch: Batch) -> Inputs:
    """A batch's inputs. Pixels get stability's noise if its rows are `noisy`, by their `seed` and `index`."""
    inputs = network.inputs_of(batch)
    if isinstance(inputs, dict) or "noisy" not in batch:
        return inputs
    keys = image_keys(random_key(batch["seed"][0], "views"), batch["index"])
    return perturbed(inputs, network.normalisation, keys, batch["noisy"][0])


def segment_as_published(model: PartModel, batch: Batch, *, split: int, classifies: bool = True) -> Segmented:
    """`segment` with two faults of PDiscoFormer's code, for comparing with its tables.

    The training noise stays on, and the parts come from pixels that are not normalised.

    Args:
      model: PDiscoFormer's or PDiscoNet's.
      batch: of pixels, with each row's `seed` and `index`.
      split: the split's number, so that each split gets its own noise.
      classifies: whether to take the second pass, on normalised pixels, that the logits need.
    """
    key = jax.random.fold_in(random_key(batch["seed"][0], "evaluation"), split)
    grid, channels = model.network.spec.grid, model.network.head.num_parts + 1
    # Drawn flat, which gives the same numbers. A CPU's compiler takes seconds to unroll short axes.
    draw = jax.vmap(lambda own: jax.random.gumbel(own, (grid**2 * channels,)))
    noise = draw(image_keys(key, batch["index"])).reshape(-1, grid, grid, channels)
    outputs = model.segment(UNNORMALISED(batch["image"]), noise)
    if classifies:
        outputs = model.segment(model.network.inputs_of(batch), noise)._replace(maps=outputs.maps)
    return Segmented(outputs)

"""What the runner compiles: pure functions of a model and a batch of rows."""

import jax
from jaxtyping import Array, Float

from pdisco_jax.data.batches import Batch
from pdisco_jax.data.views import UNNORMALISED
from pdisco_jax.masks.probe import foreground_scores
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Inputs, Network
from pdisco_jax.metrics.activations import perturbed
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.rng import gumbel, image_keys, random_key


def localize(model: PartModel, batch: Batch) -> Float[Array, "batch grid grid"]:
    """The first pass: foreground scores in tiles of whole photos."""
    assert model.localizer is not None
    grids = model.network.grids(model.params, model.network.inputs_of(batch))
    return foreground_scores(model.localizer.probe, grids.frozen)  # tokens that training does not change


def segment(model: PartModel, batch: Batch) -> Outputs:
    """The crop pass: part maps and logits for objects' crops."""
    return model.segment(noisy_inputs(model.network, batch), labels=batch.get("label"))


def summarise(model: PartModel, batch: Batch) -> Outputs:
    """`segment` with empty maps, so that the compiler leaves out the CRF."""
    outputs = segment(model, batch)
    return outputs._replace(maps=outputs.maps[:, :0, :0], of_true_class=None)


def noisy_inputs(network: Network, batch: Batch) -> Inputs:
    """A batch's inputs. Pixels get stability's noise if its rows are `noisy`, by their `seed` and `index`."""
    inputs = network.inputs_of(batch)
    if isinstance(inputs, dict) or "noisy" not in batch:
        return inputs
    keys = image_keys(random_key(batch["seed"][0], "views"), batch["index"])
    return perturbed(inputs, network.normalisation, keys, batch["noisy"][0])


def segment_as_published(model: PartModel, batch: Batch, *, split: int, classifies: bool = True) -> Outputs:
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
    noise = jax.vmap(lambda own: gumbel(own, (grid, grid, channels)))(image_keys(key, batch["index"]))
    outputs = model.segment(UNNORMALISED(batch["image"]), noise)
    if classifies:
        outputs = model.segment(model.network.inputs_of(batch), noise)._replace(maps=outputs.maps)
    return outputs

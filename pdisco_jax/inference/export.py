"""A model as StableHLO, weights included, which runs with JAX alone."""

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.masks.regions import object_region
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, refuse_existing, write_json
from pdisco_jax.weights.model import Model

PLATFORMS = ("cpu", "cuda", "tpu")
_MAX_BYTES = 2 * 10**9  # a FlatBuffer holds 2 GiB


def export(model: Model, destination: epath.Path, precision: str = "float32") -> None:
    """Also writes the class names and the image size to `destination` plus `.json`."""
    if destination.is_dir():
        raise UserError(f"{destination} is a folder. Name a file in it.")
    notes = destination.with_name(f"{destination.name}.json")
    refuse_existing(destination, notes)
    network, side = model.network(Compute(precision)), model.backbone.image_size
    params = network.cast_for_matmuls(model.params)
    if (size := sum(x.nbytes for x in params.values())) > _MAX_BYTES:
        raise UserError(f"The weights take {size / 1e9:.1f} GB, and an exported file holds 2 GB at most.")

    def predict(pixels: Array) -> dict[str, Array]:
        named = {}
        if model.second_look:
            whole = jax.vmap(lambda photo: _squashed(photo, jnp.array([0.0, 0, 1, 1]), side))(pixels)
            regions = jax.vmap(object_region)(network.first_look(params, whole))
            named["boxes"] = regions * jnp.array(pixels.shape[2:0:-1] * 2)
            pixels = jax.vmap(lambda photo, region: _squashed(photo, region, side))(pixels, regions)
        outputs = network.on_pixels(params, pixels)
        named["part_maps"] = outputs.maps
        if outputs.logits is not None:
            named |= {
                "probabilities": jax.nn.softmax(outputs.logits / model.trust.temperature),
                "part_logits": outputs.part_logits,
            }
        return named

    shape = "batch, height, width, 3" if model.second_look else f"batch, {side}, {side}, 3"
    pixels = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.uint8)
    framing = "whole" if model.second_look else model.framing
    with atomically(destination) as draft:
        draft.write_bytes(jax.export.export(jax.jit(predict), platforms=PLATFORMS)(pixels).serialize())
        write_json(
            notes,
            {
                "image_size": side,
                "framing": framing,
                "class_names": model.class_names,
                "part_names": model.part_names,
            },
        )


def _squashed(photo: Array, region: Array, side: int) -> Array:
    """`region_pixels` on the device."""
    size, (start, end) = jnp.array(photo.shape[:2]), region.reshape(2, 2)[:, ::-1]
    scale = side / ((end - start) * size)
    pixels = photo.astype(jnp.float32)
    return jax.image.scale_and_translate(
        pixels, (side, side, 3), (0, 1), scale, -start * size * scale, "linear"
    )

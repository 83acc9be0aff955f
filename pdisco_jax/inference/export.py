"""A model as one file, weights included, which runs without this package: ONNX or StableHLO."""

import json
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.inference import whole_photos
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, refuse_existing, write_json
from pdisco_jax.weights.model import Model

PLATFORMS = ("cpu", "cuda", "tpu")
_MAX_BYTES = 2 * 10**9  # a FlatBuffer holds 2 GiB, and so does a protocol buffer
_OPSET = 21


def export(model: Model, destination: epath.Path, precision: str = "float32") -> None:
    """Writes ONNX for `.onnx`. Otherwise it writes StableHLO, and the names in `destination` plus `.json`."""
    if destination.is_dir():
        raise UserError(f"{destination} is a folder. Name a file in it.")
    is_onnx, beside = destination.suffix.lower() == ".onnx", destination.with_name(f"{destination.name}.json")
    refuse_existing(destination, *[beside] * (not is_onnx))
    if is_onnx and precision != "float32":
        raise UserError(
            "ONNX is written in float32, since its runtimes lack bfloat16 on CPUs. Leave out --precision."
        )
    takes_whole, side = is_onnx or model.second_look, model.backbone.image_size
    predict = _pipeline(model, precision, takes_whole, gives_masks=is_onnx)
    notes = {
        "image_size": side,
        "framing": "whole" if model.second_look else model.framing,
        "class_names": model.class_names,
        "part_names": model.part_names,
    }
    with atomically(destination) as draft:
        if is_onnx:
            draft.write_bytes(_as_onnx(predict, notes))
            return
        shape = jax.export.symbolic_shape(
            "batch, height, width, 3" if takes_whole else f"batch, {side}, {side}, 3"
        )
        exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(
            jax.ShapeDtypeStruct(shape, np.uint8)
        )
        draft.write_bytes(exported.serialize())
        write_json(beside, notes | {"jax": jax.__version__})


def _pipeline(
    model: Model, precision: str, takes_whole: bool, gives_masks: bool
) -> Callable[[Array], dict[str, Array]]:
    network = model.network(Compute(precision))
    params = network.cast_for_matmuls(model.params)
    if (size := sum(x.nbytes for x in params.values())) > _MAX_BYTES:
        raise UserError(f"The weights take {size / 1e9:.1f} GB, and an exported file holds 2 GB at most.")

    def predict(pixels: Array) -> dict[str, Array]:
        named, crops = {}, (photos := pixels.astype(jnp.float32))
        if takes_whole:
            named["boxes"] = whole_photos.find_boxes(network, params, photos)
            crops = whole_photos.squashed(photos, named["boxes"], network.view.size)
        outputs = network(params, network.normalisation(crops))
        named["part_maps"] = outputs.maps
        if gives_masks:
            named["masks"] = whole_photos.masks_of(outputs.maps, photos, named["boxes"], model.second_look)
        if outputs.logits is not None:
            named["probabilities"] = jax.nn.softmax(outputs.logits / model.trust.temperature)
            named["part_logits"] = outputs.part_logits
        return named

    return predict


def _as_onnx(predict: Callable[[Array], dict[str, Array]], notes: dict[str, Any]) -> bytes:
    try:
        import jax2onnx
        import onnx_ir
        from onnx_ir.passes.common import RemoveUnusedNodesPass
    except ImportError as error:
        raise UserError(
            f"ONNX needs the 'onnx' extra ({error}). Install it with pip install \".[onnx]\"."
        ) from None
    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    shapes = jax.eval_shape(predict, jax.ShapeDtypeStruct((1, 64, 64, 3), np.uint8))

    def one_by_one(pixels: Array) -> dict[str, Array]:
        """The converter's rules for `pad` and others need a fixed batch size."""
        return jax.lax.map(lambda photo: {k: x[0] for k, x in predict(photo[None]).items()}, pixels)

    converted: Any = jax2onnx.to_onnx(
        one_by_one,
        [jax.ShapeDtypeStruct(("batch", "height", "width", 3), np.uint8)],
        opset=_OPSET,
        input_names=["pixels"],
        output_names=sorted(shapes),
    )
    # ONNX Runtime would warn of each unused constant.
    tidied = RemoveUnusedNodesPass()(onnx_ir.from_proto(converted)).model
    for graph in tidied.graph.subgraphs():
        for name in [name for name, x in graph.initializers.items() if not (x.uses() or x.is_graph_output())]:
            del graph.initializers[name]
    for output in tidied.graph.outputs:
        output.shape = onnx_ir.Shape(["batch", *(output.shape or ())[1:]])
    tidied.metadata_props.update({key: json.dumps(value) for key, value in notes.items()})
    return onnx_ir.to_proto(tidied).SerializeToString()

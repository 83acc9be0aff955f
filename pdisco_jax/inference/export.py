"""A model as one file, weights included, which runs without this package: ONNX or StableHLO."""

import functools
import json
import logging
from collections.abc import Callable, Mapping

import jax
import numpy as np
from etils import epath
from jaxtyping import Array

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.inference.traced_route import predict_photos
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import atomically, refuse_existing, write_json

Predict = Callable[[Array], dict[str, Array]]  # from photos to outputs by name

PLATFORMS = ("cpu", "cuda", "tpu")
_MAX_BYTES = 2 * 10**9  # a FlatBuffer holds 2 GiB, and so does a protocol buffer
_OPSET = 21


def export(model: PartModel, destination: epath.Path, precision: str = "float32") -> None:
    """Writes ONNX for `.onnx`. Otherwise it writes StableHLO, and the names in `destination` plus `.json`."""
    if destination.is_dir():
        raise UserError(f"{destination} is a folder. Name a file in it.")
    is_onnx = destination.suffix.lower() == ".onnx"
    notes_file = destination.with_name(f"{destination.name}.json")
    refuse_existing(destination)
    if not is_onnx:
        refuse_existing(notes_file)
    if is_onnx and precision != "float32":
        raise UserError(
            "ONNX is written in float32, since its runtimes lack bfloat16 on CPUs. Leave out --precision."
        )
    model = model.with_compute(Compute(precision))
    model = model.replace(params=model.network.cast_for_matmuls(model.params))
    size = sum(x.nbytes for x in model.params.values())
    if size > _MAX_BYTES:
        raise UserError(f"The weights take {size / 1e9:.1f} GB, and an exported file holds 2 GB at most.")

    predict = functools.partial(predict_photos, model)
    notes = {
        "image_size": model.network.spec.image_size,
        "framing": "whole" if model.localizer else model.network.framing,
        "class_names": model.class_names,
        "part_names": model.part_names,
    }
    with atomically(destination) as draft:
        draft.write_bytes(_as_onnx(predict, notes) if is_onnx else _as_stablehlo(predict))
        if not is_onnx:
            write_json(notes_file, notes | {"jax": jax.__version__})


def _as_stablehlo(predict: Predict) -> bytes:
    pixels = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, height, width, 3"), np.uint8)
    # Each operation would otherwise carry the paths of the source files that it was traced in.
    limit = "jax_traceback_in_locations_limit"
    usual = jax.config.values[limit]
    jax.config.update(limit, 0)
    try:
        return bytes(jax.export.export(jax.jit(predict), platforms=PLATFORMS)(pixels).serialize())
    finally:
        jax.config.update(limit, usual)


def _as_onnx(predict: Predict, notes: Mapping[str, object]) -> bytes:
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

    converted = jax2onnx.to_onnx(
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

"""Chooses how many images a forward pass takes at once."""

from jax.sharding import Mesh

from pdisco_jax.masks import crf
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import round_down_to_8

_TOKENS_THAT_FILL_A_DEVICE = 2**16
_SHARE_OF_FREE_MEMORY = 0.4  # for one batch, since two are under way at a time
_HOST_BYTES = 2**28  # for one batch's pixels and outputs
_FLOAT32 = 4  # bytes


def choose_batch_size(model: PartModel, mesh: Mesh) -> int:
    """The images in a batch, over all the mesh's devices.

    An accelerator gets enough to keep it busy, as far as its memory and the host's allow, in multiples of 8.
    A CPU gets the few that stay in its cache: it gains nothing from more, and would pay for padding.
    """
    if mesh.devices.flat[0].platform == "cpu":
        return mesh.size * model.network.chunk_size
    spec = model.network.spec
    maps = _FLOAT32 * model.map_side**2 * (model.num_parts + 1)
    on_host = 2 * 3 * spec.image_size**2 + max(maps, 2 * spec.grid**2 * spec.width)  # or cached features
    each = min(round(_TOKENS_THAT_FILL_A_DEVICE / spec.tokens), max(_HOST_BYTES // on_host // mesh.size, 8))
    if pool := devices.memory_pool(mesh):
        free = pool - sum(x.size * x.dtype.itemsize for x in model.params.values())
        each = min(each, int(_SHARE_OF_FREE_MEMORY * free / _bytes_on_device(model)))
    return mesh.size * round_down_to_8(each)


def _bytes_on_device(model: PartModel) -> int:
    """An upper estimate for one image. tools/compile_for_gpu.py shows what the compiler really takes."""
    spec, head = model.network.spec, model.network.head
    values = 12 * spec.tokens * spec.width  # a block's stream, its query, key and value, and its MLP
    if model.network.backbone.compute.attention == "xla":  # A fused kernel never holds the attention matrix.
        values += 2 * spec.heads * spec.tokens**2
    if head.parts_per_class:
        values += 3 * spec.grid**2 * head.num_classes * head.num_parts
    values += 4 * model.map_side**2 * (head.num_parts + 1)
    if model.refiner:
        values += 2 * model.map_side**2 * 8 * len(crf.CRF.dilations)  # the CRF's weights for each neighbour
    return _FLOAT32 * values

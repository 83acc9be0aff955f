"""Compiles the real programs of `train` and `predict` for NVIDIA cards, on a machine that has none.

    python tools/compile_for_gpu.py cub cub:fast --cards 2080ti h100 --devices 1 4 [--config.KEY=VALUE]

It needs the `cuda13` extra in an environment of its own, and no driver; `make test-gpu-compile` makes one.
The product chooses the precision, the batch size, the microbatches and recomputation, as it would on that
card. For each program this prints the memory, the bytes that fused kernels move and the library calls, and
it fails if one does not fit the card's memory pool.

Nothing runs and nothing is tuned. cuDNN's attention is left opaque, so its workspace is not counted. It
reaches the compiler through JAX's private API.
"""

import argparse
import collections
import contextlib
import itertools
import math
import os
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_mock_custom_calls=true"

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pdisco_jax.backbones import compute
from pdisco_jax.backbones.base import within
from pdisco_jax.backbones.vit import SIZES, ViTSpec
from pdisco_jax.cli.options import take_overrides
from pdisco_jax.config import Config
from pdisco_jax.config.files import get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.masks.localizer import Localizer
from pdisco_jax.masks.refiner import CrfRefiner
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.batch_size import choose_batch_size
from pdisco_jax.pipeline.encoder import encode_batch
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import compile_program, with_settings
from pdisco_jax.training.fitting import fixed_training_views
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.memory import bytes_needed, compile_steps
from pdisco_jax.training.step import initial_state, split_params


class Card(NamedTuple):
    """NVIDIA's published figures."""

    capability: tuple[int, int]
    cores: int
    float_units: int  # in a core
    shared_memory: int  # bytes in a core
    shared_memory_for_a_block: int
    bandwidth: int  # bytes a second
    l2_cache: int
    gigahertz: float
    memory: int

    @property
    def pool(self) -> int:
        """What JAX takes by default."""
        return self.memory * 3 // 4


CARDS = {
    "2080ti": Card((7, 5), 68, 64, 65536, 65536, 616 * 10**9, 5767168, 1.55, 11546394624),
    "t4": Card((7, 5), 40, 64, 65536, 65536, 320 * 10**9, 4194304, 1.59, 15655829504),
    "v100": Card((7, 0), 80, 64, 98304, 98304, 898 * 10**9, 6291456, 1.53, 16935682048),
    "a100": Card((8, 0), 108, 64, 167936, 166912, 1555 * 10**9, 41943040, 1.41, 42298834944),
    "h100": Card((9, 0), 132, 128, 233472, 232448, 3352 * 10**9, 52428800, 1.98, 84942979072),
}
BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "f16": 2, "f8e4m3fn": 1, "s8": 1, "u8": 1, "pred": 1}


class Compiled(NamedTuple):
    name: str
    form: str  # what the product chose
    program: jax.stages.Compiled


def absent_devices(name: str, count: int) -> Mesh:
    """A mesh of cards that can be compiled for, and not run on."""
    card, (major, minor) = CARDS[name], CARDS[name].capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    target = f"""
        gpu_device_info {{
          name: "{name}" cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {card.cores} fpus_per_core: {card.float_units} clock_rate_ghz: {card.gigahertz}
          device_memory_size: {card.memory} memory_bandwidth: {card.bandwidth} l2_cache_size: {card.l2_cache}
          shared_memory_per_core: {card.shared_memory} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {card.shared_memory_for_a_block}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
          dnn_version: "9.24.0"
        }}
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 24 }} runtime_version {{ major: 13 }}
    """
    jax.devices()  # registers the CUDA plugin
    if "cuda" not in xla_bridge._topology_factories:
        sys.exit('error: JAX has no CUDA plugin. In a new environment, run pip install ".[cuda13]".')
    topology = xla_bridge._topology_factories["cuda"]("", target_config=target, topology=f"1x1x{count}")
    return Mesh(np.array(topology._make_compile_only_devices()), (devices.BATCH_AXIS,))


@contextlib.contextmanager
def as_if_on(card: Card) -> Iterator[None]:
    """Answers the product's few questions about the hardware as this card would."""
    # cuDNN needs a live driver to plan a call. Under another name, XLA keeps the call's shapes and layouts.
    opaque = {key: name.replace("__cudnn$", "opaque_") for key, name in cudnn._custom_name_maps.items()}
    with (
        mock.patch.dict(cudnn._custom_name_maps, opaque),
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(devices, "memory_pool", return_value=card.pool),
        mock.patch.object(devices, "place", lambda tree, *_: tree),
        mock.patch.object(compute, "_has_bfloat16", return_value=card.capability >= (8, 0)),
        mock.patch.object(compute, "find_fault", return_value=None),
    ):
        yield


def architecture_of(config: Config) -> ViTSpec:
    """The config's backbone, from its name, so that no weights are downloaded."""
    named = re.search(rf"vit_({'|'.join(SIZES)})_patch(\d+)", config.model.backbone)
    if named is None:
        sys.exit(f"error: {config.model.backbone} is not one of timm's ViTs.")
    spec, inserted = SIZES[named[1]].replace(patch_size=int(named[2])), config.model.inserted_blocks
    return spec.replace(
        grid=spec.grid_for(config.data.image_size),
        registers=4 if "reg4" in config.model.backbone else 0,
        depth=spec.depth + inserted,
        inserted=inserted,
        output=config.model.backbone_output,
    )


def on_devices(shapes, mesh: Mesh, spec: PartitionSpec = devices.REPLICATED):
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def compile_all(method: Method, mesh: Mesh) -> Iterator[Compiled]:
    """The programs of a run of this method, and of predicting with its model."""
    config, network, side = method.config, method.network, method.network.view.size
    key = jax.random.key(0)
    params = jax.eval_shape(lambda: network.init(key) | method.init(key))
    model = PartModel(network.with_enlargement(config.model.enlargement), params)
    if config.model.second_look:
        probe = np.zeros(network.spec.width + 1, np.float32)
        model = PartModel(network, params, Localizer(probe), CrfRefiner(probe))
    weights = jax.eval_shape(PartModel.for_programs, model)
    size = choose_batch_size(weights, mesh)
    pixels = {"image": jax.ShapeDtypeStruct((size, side, side, 3), np.uint8)}

    def forward(name, program, weights, batch) -> Compiled:
        inputs = on_devices(weights, mesh), on_devices(batch, mesh, devices.BY_IMAGE)
        return Compiled(name, f"batch {size}", compile_program(program, mesh).lower(*inputs).compile())

    if model.localizer:
        yield forward("predict: localize", programs.localize, weights, pixels)
    yield forward("predict: segment", programs.segment, weights, pixels)

    batch = pixels
    if views := fixed_training_views(method, params):
        extras = method.extra_features if views.extras.digest else None
        encode = with_settings(
            encode_batch, network=network, with_colours=config.model.second_look, extra_features=extras
        )
        backbone = within("backbone", weights.params)
        indexed = pixels | {"index": jax.ShapeDtypeStruct((size,), np.int32)}
        yield forward("train: encode", encode, backbone, indexed)
        batch = {"features": jax.eval_shape(encode, backbone, indexed)}

    row = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), batch) | {"label": np.int32(0)}
    trained, frozen = split_params(method, params)
    state = on_devices(jax.eval_shape(lambda x: initial_state(method, x, mesh), trained), mesh)
    frozen = on_devices(jax.eval_shape(network.cast_for_matmuls, frozen), mesh)
    layout = BatchLayout.of(config.train, mesh).suited_to(method, params)
    layout, steps = compile_steps(method, layout, state, frozen, row, steps_per_epoch=1000)
    form = f"microbatches {layout.microbatches}" + (
        ", remat" if method.network.backbone.compute.remat else ""
    )
    for index, step in steps.items():
        yield Compiled(f"train: {method.stages()[index].name}", form, step)


def bytes_moved(hlo: str, computation: str = r"ENTRY \S+") -> int:
    """What the fused kernels read and write. Library calls are not counted."""
    body = re.search(rf"(?ms)^{computation} \(.*?^}}", hlo)
    sizes, moved = {}, 0
    for line in body[0].splitlines():
        instruction = re.match(r"\s*(?:ROOT )?%?(\S+) = (.*?) ([a-z-]+)\((.*?)\)", line)
        if instruction is None:
            continue
        name, shapes, operation, operands = instruction.groups()
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", shapes)
        sizes[name] = sum(
            BYTES.get(x, 4) * math.prod(map(int, re.findall(r"\d+", axes))) for x, axes in arrays
        )
        if operation == "fusion":
            moved += sizes[name] + sum(sizes.get(x, 0) for x in re.findall(r"%([\w.-]+)", operands))
        if operation == "while":
            turns = re.search(r'"known_trip_count":{"n":"(\d+)"', line)
            inner = re.escape(re.search(r"body=(\S+?),", line + ",")[1])
            moved += (int(turns[1]) if turns else 1) * bytes_moved(hlo, inner)
    return moved


def library_calls(hlo: str) -> str:
    calls = collections.Counter(re.findall(r'custom_call_target="([^"]+)"', hlo))
    calls.update(re.findall(r" (all-reduce|all-gather|reduce-scatter|while)(?:-start)?\(", hlo))
    return ", ".join(
        f"{count} {name.strip('_').replace('opaque_', 'cudnn$')}" for name, count in calls.items()
    )


def main() -> None:
    overrides, words = take_overrides(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="+", help="as for `pdisco train --config`")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=["2080ti", "t4", "h100"])
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--classes", type=int, default=200)
    parser.add_argument("--hlo", type=pathlib.Path, help="a folder for the optimised programs' text")
    arguments = parser.parse_args(words)

    too_large = []
    for source, name, count in itertools.product(arguments.configs, arguments.cards, arguments.devices):
        config, card, mesh = get_config(source, overrides), CARDS[name], absent_devices(name, count)
        spec, task = architecture_of(config), Task(list(map(str, range(arguments.classes))))
        method = import_method(config.method)(config, spec, task)
        with as_if_on(card):
            chosen = compute.choose_compute(
                spec, config.model.precision, config.model.attention, config.train.remat
            )
            method.network = method.network.with_compute(chosen)
            pool = f"a pool of {card.pool / 1e9:.1f} GB"
            print(f"{source} on {count} x {name}: {chosen.name}, {chosen.attention}, {pool}")
            for title, form, program in compile_all(method, mesh):
                hlo, needed = program.as_text(), bytes_needed(program)
                sizes = f"takes {needed / 1e9:5.2f} GB, moves {bytes_moved(hlo) / 1e9:5.1f} GB"
                print(f"  {title:<20} {form:<22} {sizes}  {library_calls(hlo)}", flush=True)
                case = f"{source} {count} {name} {title}"
                if needed > card.pool:
                    too_large.append(case)
                if arguments.hlo:
                    arguments.hlo.mkdir(parents=True, exist_ok=True)
                    (arguments.hlo / (re.sub(r"\W+", "_", case) + ".txt")).write_text(hlo)
    if too_large:
        sys.exit(f"error: These do not fit: {'; '.join(too_large)}.")


if __name__ == "__main__":
    main()

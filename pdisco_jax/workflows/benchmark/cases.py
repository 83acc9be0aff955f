"""What is measured. Each case runs the product's own code, and gives rows of results."""

import contextlib
import dataclasses
import functools
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.config.files import get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.data.batches import read_in_order, training_batches
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.batch_size import choose_batch_size
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import compile_program, in_streams
from pdisco_jax.runtime.hardware import CORES
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.step import initial_state, make_step, split_params
from pdisco_jax.workflows.benchmark import arithmetic
from pdisco_jax.workflows.benchmark.commands import drawn_jpeg
from pdisco_jax.workflows.benchmark.timing import Clock, compile_timed, spread

Row = dict[str, Any]

_CLASSES = 200
_STREAMED = 9
_READ_A_SECOND = 300  # by a core, roughly


@dataclasses.dataclass
class Bench:
    config: ConfigDict
    spec: ViTSpec
    clock: Clock
    step_seconds: float = 0.0  # once the train step has been measured

    @functools.cached_property
    def layout(self) -> BatchLayout:
        return BatchLayout.of(self.config.train)

    @functools.cached_property
    def method(self) -> Method:
        model, task = self.config.model, Task(list(map(str, range(_CLASSES))))
        method = import_method(self.config.method)(self.config, self.spec, task)
        compute = choose_compute(self.spec, model.precision, model.attention, self.config.train.remat)
        method.network = method.network.with_compute(compute)
        return method

    @functools.cached_property
    def params(self) -> Params:
        rng, shapes = np.random.default_rng(0), self.method.network.shapes()
        return {
            name: name.endswith("scale") + 0.02 * rng.standard_normal(shape, np.float32)
            for name, shape in shapes.items()
        }

    def pixels(self, count: int) -> np.ndarray:
        side = self.spec.image_size
        return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def train_step(bench: Bench) -> Iterator[Row]:
    row = _step(bench)
    bench.step_seconds = row["batch_size"] / row["fastest"]
    yield row | {"flops": arithmetic.training(bench.spec)}


def prototypes_step(bench: Bench) -> Iterator[Row]:
    """The second stage of part prototypes, from pixels."""
    keys = "model.precision", "model.attention", "train.batch_size", "train.num_devices", "train.remat"
    settings = {key: bench.config[key] for key in keys}
    config = get_config("prototypes_cub", settings | {"train.accumulation_steps": 1})
    spec = dataclasses.replace(bench.spec, depth=bench.spec.depth + 1, inserted=1)
    yield _step(Bench(config, spec, bench.clock)) | {"flops": arithmetic.fitting(spec)}


def _step(bench: Bench) -> Row:
    method, layout, size = bench.method, bench.layout, bench.config.train.batch_size
    trained, frozen = split_params(method, bench.params)
    frozen = devices.place(method.network.cast_for_matmuls(frozen), layout.mesh)
    state = initial_state(method, trained, layout.mesh)
    batch = layout.place({"image": bench.pixels(size), "label": np.arange(size, dtype=np.int32) % _CLASSES})
    take_step = make_step(method, method.stages()[-1], 1000, layout.mesh)
    program, costs = compile_timed(take_step, state, frozen, batch)

    def step() -> Any:
        nonlocal state
        state, metrics = program(state, frozen, batch)
        return metrics

    return {"batch_size": size, **spread(bench.clock.rates(step, size)), **costs}


def inference(bench: Bench) -> Iterator[Row]:
    """One image a device, and then a stream of the runner's batches."""
    mesh = bench.layout.mesh
    runner = Runner(PartModel(bench.method.network, bench.params), mesh)
    for size, batches in ((mesh.size, 1), (runner.batcher.batch_size, _STREAMED)):
        inputs = runner.weights, devices.place({"image": bench.pixels(size)}, mesh, devices.BY_IMAGE)
        program, costs = compile_timed(compile_program(programs.segment, mesh), *inputs)

        def stream(
            program: Callable[..., Any] = program, inputs: tuple = inputs, batches: int = batches
        ) -> Any:
            return list(in_streams(lambda _: jax.block_until_ready(program(*inputs)), range(batches), mesh))[
                -1
            ]

        rates = bench.clock.rates(stream, batches * size)
        yield {"batch_size": size, "flops": arithmetic.forward(bench.spec), **spread(rates), **costs}


def pipeline(bench: Bench) -> Iterator[Row]:
    """Decoding and augmenting on all cores, with no model."""
    size = bench.config.train.batch_size
    several = 4 * CORES  # batches, so that what was read ahead is a small part
    batches = training_batches(_photos(size), bench.method.view, batch_size=size, seed=0, steps=range(10**9))

    def read() -> list[int]:
        return [len(next(batches)) for _ in range(several)]

    with contextlib.closing(batches):
        read()  # starts the threads or processes
        rates = bench.clock.rates(read, several * size)
    yield {"batch_size": size, **spread(rates)}


def reading(bench: Bench) -> Iterator[Row]:
    """The input of scoring and of the feature cache, as if the forward pass cost nothing."""
    view = bench.method.network.view
    size = choose_batch_size(PartModel(bench.method.network, bench.params), bench.layout.mesh)
    examples = _photos(max(round(_READ_A_SECOND * CORES * bench.clock.seconds), size))
    start = time.perf_counter()
    count = sum(
        map(len, read_in_order(lambda example: [{"image": view.plain(example)}], examples, view.size))
    )
    yield {"batch_size": size, **spread([int(count) / (time.perf_counter() - start)])}


def epoch(bench: Bench) -> Iterator[Row]:
    """The real loop, from JPEG bytes to a checkpoint. The first epoch, which compiles, is left out."""
    size = bench.config.train.batch_size
    steps = max(round(2 * bench.clock.seconds / (bench.step_seconds or np.inf)), 2)
    with tempfile.TemporaryDirectory() as folder, Checkpoints(epath.Path(folder)) as checkpoints:
        trainer = Trainer(bench.method, bench.params, _photos(steps * size), bench.layout, checkpoints)
        ends = [time.perf_counter() for progress in trainer.run() if progress.for_review]
    rates = (steps * size / np.diff(ends)).tolist()
    yield {"batch_size": size, "flops": arithmetic.training(bench.spec), **spread(rates)}


def _photos(count: int) -> list[Example]:
    files = [ImageFile("a drawn photo", io.BytesIO(drawn_jpeg(seed)).getvalue) for seed in range(8)]
    return [Example(str(index), index % _CLASSES, files[index % len(files)]) for index in range(count)]


CASES: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "train": train_step,
    "prototypes": prototypes_step,
    "inference": inference,
    "pipeline": pipeline,
    "reading": reading,
    "epoch": epoch,
}

"""Takes a data set's examples through a runner's two passes, for training and scoring.

The programs and the crops are those of users' photos. A data set differs in three ways: the hosts share it,
it is located as a whole before any crop pass, and its cached features may stand in for its pixels.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pdisco_jax.data.batches import read_in_order
from pdisco_jax.data.dataset import Example, numbered
from pdisco_jax.masks.localizer import tiles_of
from pdisco_jax.methods.head import Outputs
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.encoder import Encoding
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.batching import Program, Row
from pdisco_jax.runtime.progress import with_progress


def locate(runner: Runner, examples: Sequence[Example], title: str = "Locating") -> list[Example]:
    """An example for each object, with its `region`. Without a localiser, or once located, they stay."""
    localizer = runner.model.localizer
    if localizer is None or all(example.region for example in examples):
        return list(examples)
    tiles = [tiles_of(example) for example in examples]
    outputs = _shared_pass(runner, programs.localize, list(itertools.chain(*tiles)))
    located = []
    for example, own_tiles in with_progress(zip(examples, tiles, strict=True), title, len(examples)):
        scores = [tile_scores for (tile_scores,) in itertools.islice(outputs, len(own_tiles))]
        regions = localizer.regions(np.stack(scores), example.image.size())
        located += [dataclasses.replace(example, region=region) for region in regions]
    return located


def results_of(
    runner: Runner,
    examples: Sequence[Example],
    title: str,
    *,
    whole: bool = False,
    noisy: bool = False,
    seed: int = 0,
    program: Program[PartModel, Outputs] = programs.segment,
) -> Iterator[PhotoResult]:
    """Each example's result, in order, on every host.

    Args:
      runner: of the model.
      examples: they are located first, if need be. A result's `example.index` is its place among them.
      title: for the display of progress.
      whole: whether a model that sees the centre square sees the rest too, as a mask needs.
      noisy: whether the pixels get stability's noise.
      seed: of any noise.
      program: the crop pass.
    """
    examples = numbered(locate(runner, examples))
    outputs = _shared_pass(runner, program, examples, whole, noisy, seed)
    for example, own in with_progress(zip(examples, outputs, strict=True), title, len(examples)):
        yield PhotoResult.of(runner.model, example, [runner.model.network.view.crop(example, whole)], own)


def _shared_pass[Output](
    runner: Runner,
    program: Program[PartModel, Output],
    examples: Sequence[Example],
    whole: bool = False,
    noisy: bool = False,
    seed: int = 0,
) -> Iterator[list[Output]]:
    """The program's output for every square of each example's crop."""
    view = runner.model.network.view  # Worker processes get this, and not the runner.
    needs_windows = whole and view.framing == "centre" and not runner.model.localizer

    def read_pixels(example: Example) -> list[Row]:
        return [{"image": square} for square in view.crop(example, whole).pixels(example.image)]

    def with_details(example: Example, rows: list[Row]) -> tuple[Example, list[Row]]:
        details = {"index": np.int32(example.index), "noisy": np.bool_(noisy), "seed": np.uint32(seed)}
        label = {} if example.label is None else {"label": np.int32(example.label)}
        return example, [row | details | label for row in rows]

    def run(own: Sequence[Example]) -> Iterator[list[Output]]:
        if runner.features and not needs_windows:
            cached = runner.features.get_or_encode(own, Encoding(view, noisy=noisy))
            rows: Iterable[list[Row]] = ([{"features": x} for x in views] for views in cached)
        else:
            rows = read_in_order(read_pixels, own, view.size)
        items = itertools.starmap(with_details, zip(own, rows, strict=True))
        return (outputs for _, outputs in runner.batcher.map(program, runner.weights, items))

    return hosts.share_work(run, examples)

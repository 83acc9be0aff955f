"""The runner: photos in, and a `PhotoResult` for each out.

A photo takes up to two passes. If the model has a localiser, `programs.localize` sees the photo's tiles and
the objects' regions follow. Then `programs.segment` sees each object's crop.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import numpy as np
from jax.sharding import Mesh

from pdisco_jax.data.batches import read_in_order
from pdisco_jax.data.crops import Crop, ObjectCrop
from pdisco_jax.data.dataset import Example, numbered
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS
from pdisco_jax.data.images.photos import BYTES_PER_PIXEL, Decoded, Source, open_photo, settled
from pdisco_jax.masks.localizer import tile_regions, tiles_of
from pdisco_jax.methods.head import Outputs
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.batch_size import choose_batch_size
from pdisco_jax.pipeline.encoder import Encoding
from pdisco_jax.pipeline.features import FeatureCache
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import FoundObject, PhotoResult
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.batching import HELD_BYTES, Batcher, Program, Row
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.threads import in_threads

log = logging.getLogger(__name__)

Cropped = tuple[Example, list[Crop]]  # a photo, with a crop for each of its objects

_MOST_HELD_BYTES = 6 * 2**20  # of one photo between its passes. A larger one is read again
_SMALL_BATCH = 8  # on each device. There is only one such size, since each takes seconds to compile


class Runner:
    """A model on this host's devices.

    Attributes:
      model: the one given, with its kernels rounded to the precision in use. Do not save this copy.
      weights: what its programs read, on the devices.
      batcher: runs those programs.
    """

    def __init__(
        self,
        model: PartModel,
        mesh: Mesh,
        batch_size: int | None = None,
        features: FeatureCache | None = None,
    ) -> None:
        """With `features`, which must be of this model's backbone, a data set's pixels are not read again."""
        self.weights = devices.place(model.for_programs(), mesh)
        self.model = model.replace(params=self.weights.params)  # so that the host's copy can be freed
        self.batcher = Batcher(mesh, batch_size or choose_batch_size(self.weights, mesh))
        self._features = features
        self._view = model.network.view

    # Users' photos, as they come.

    def stream(
        self, sources: Iterable[Source], whole: bool = False, skip_unreadable: bool = False
    ) -> Iterator[PhotoResult]:
        """Each photo's result, in order, on this host alone. Its memory does not grow with their number.

        Args:
          sources: paths, PIL images or arrays. A result's `example.index` is its place among them.
          whole: whether a model that sees the centre square sees the rest too, as a mask needs. With a
            localiser it has no effect, since all that lies outside the objects' crops is background.
          skip_unreadable: whether a photo that cannot be read is logged and left out, and not raised.
        """
        cropped = self.crops(sources, whole, skip_unreadable)
        segmented = self._stream_pass(programs.segment, cropped, self._batcher_for(sources), skip_unreadable)
        for (example, crops), outputs in segmented:
            yield self._result(example, crops, outputs)

    def crops(
        self, sources: Iterable[Source], whole: bool = False, skip_unreadable: bool = False
    ) -> Iterator[Cropped]:
        """The first half of `stream`: opens each photo, and finds its objects."""
        batcher = self._batcher_for(sources)
        most_bytes = min(HELD_BYTES // batcher.batch_size, _MOST_HELD_BYTES)

        def open_source(place: tuple[int, Source]) -> Example:
            index, source = place
            photo = open_photo(source, self._view.size, most_bytes)
            photo.size()  # read here, in a thread, and then remembered
            return Example(f"photo {index}", None, photo, index=index)

        examples = _read_each(open_source, enumerate(map(settled, sources)), skip_unreadable)
        if self.model.localizer is None:
            yield from ((example, [self._view.crop(example, whole)]) for example in examples)
            return

        def as_tiles(example: Example) -> Cropped:
            return example, [ObjectCrop(region, self._view.size) for region in tile_regions(example)]

        tiled = map(as_tiles, examples)
        for (example, _), scores in self._stream_pass(programs.localize, tiled, batcher, skip_unreadable):
            regions = self.model.localizer.regions(np.stack(scores), example.image.size())
            yield example, [ObjectCrop(region, self._view.size) for region in regions]

    def _batcher_for(self, sources: Iterable[Source]) -> Batcher:
        """A few photos get a small batch, since an accelerator's own would be nearly all padding."""
        small = _SMALL_BATCH * self.batcher.mesh.size
        if isinstance(sources, Sized) and len(sources) <= small < self.batcher.batch_size:
            return Batcher(self.batcher.mesh, small)
        return self.batcher

    def _stream_pass[Output](
        self,
        program: Program[PartModel, Output],
        photos: Iterable[Cropped],
        batcher: Batcher,
        skip_unreadable: bool,
    ) -> Iterator[tuple[Cropped, list[Output]]]:
        """Each photo with the program's output for every square of its crops."""

        def read(photo: Cropped) -> tuple[Cropped, list[Row]]:
            example, crops = photo
            width, height = example.image.size()
            with DECODED_PIXELS.reserve(width * height):
                return photo, [{"image": square} for crop in crops for square in crop.pixels(example.image)]

        return batcher.map(program, self.weights, _read_each(read, photos, skip_unreadable), _held_bytes)

    # A data set's examples, which the hosts share and whose features may be cached.

    def locate(self, examples: Sequence[Example], title: str = "Locating") -> list[Example]:
        """An example for each object, with its `region`. Without a localiser, or once located, they stay."""
        localizer = self.model.localizer
        if localizer is None or all(example.region for example in examples):
            return list(examples)
        tiles = [tiles_of(example) for example in examples]
        outputs = self._shared_pass(programs.localize, list(itertools.chain(*tiles)))
        located = []
        for example, own_tiles in with_progress(zip(examples, tiles, strict=True), title, len(examples)):
            scores = [tile_scores for (tile_scores,) in itertools.islice(outputs, len(own_tiles))]
            regions = localizer.regions(np.stack(scores), example.image.size())
            located += [dataclasses.replace(example, region=region) for region in regions]
        return located

    def results(
        self,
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
          examples: they are located first, if need be. A result's `example.index` is its place among them.
          title: for the display of progress.
          whole: as for `stream`.
          noisy: whether the pixels get stability's noise.
          seed: of any noise.
          program: the crop pass.
        """
        examples = numbered(self.locate(examples))
        outputs = self._shared_pass(program, examples, whole, noisy, seed)
        for example, own in with_progress(zip(examples, outputs, strict=True), title, len(examples)):
            yield self._result(example, [self._view.crop(example, whole)], own)

    def _shared_pass[Output](
        self,
        program: Program[PartModel, Output],
        examples: Sequence[Example],
        whole: bool = False,
        noisy: bool = False,
        seed: int = 0,
    ) -> Iterator[list[Output]]:
        """The program's output for every square of each example's crop."""
        view = self._view  # Worker processes get this, and not the runner.
        needs_windows = whole and view.framing == "centre" and not self.model.localizer

        def read_pixels(example: Example) -> list[Row]:
            return [{"image": square} for square in view.crop(example, whole).pixels(example.image)]

        def with_details(example: Example, rows: list[Row]) -> tuple[Example, list[Row]]:
            details = {"index": np.int32(example.index), "noisy": np.bool_(noisy), "seed": np.uint32(seed)}
            label = {} if example.label is None else {"label": np.int32(example.label)}
            return example, [row | details | label for row in rows]

        def run(own: Sequence[Example]) -> Iterator[list[Output]]:
            if self._features and not needs_windows:
                cached = self._features.get_or_encode(own, Encoding(view, noisy=noisy))
                rows: Iterable[list[Row]] = ([{"features": x} for x in views] for views in cached)
            else:
                rows = read_in_order(read_pixels, own, view.size)
            items = itertools.starmap(with_details, zip(own, rows, strict=True))
            return (outputs for _, outputs in self.batcher.map(program, self.weights, items))

        return hosts.share_work(run, examples)

    def _result(self, example: Example, crops: list[Crop], squares: list[Outputs]) -> PhotoResult:
        """`squares` are those of the first crop, then of the second, and so on."""
        by_crop = itertools.batched(squares, len(squares) // len(crops))
        objects = []
        for crop, outputs in zip(crops, by_crop, strict=True):
            maps = np.stack([square.maps for square in outputs])
            objects.append(FoundObject(crop, maps, self.model.refiner is not None, outputs[0]))
        return PhotoResult(example, objects)


def _read_each[Item, Result](
    read: Callable[[Item], Result], photos: Iterable[Item], skip_unreadable: bool
) -> Iterator[Result]:
    """`read` of each photo, in threads and in order."""

    def read_or_skip(photo: Item) -> list[Result]:
        try:
            return [read(photo)]
        except UserError as error:
            if not skip_unreadable:
                raise
            log.error("%s", error)
            return []

    return itertools.chain.from_iterable(in_threads(read_or_skip, photos, THREADS))


def _held_bytes(photo: Cropped) -> int:
    """What a photo takes while it waits decoded, as arrays, PIL images and small files do."""
    image = photo[0].image
    width, height = image.size()
    return BYTES_PER_PIXEL * width * height if isinstance(image, Decoded) else 0

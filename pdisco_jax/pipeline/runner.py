"""The runner: photos in, and a `PhotoResult` for each out.

A photo takes up to two passes. If the model has a localiser, `programs.localize` sees the photo's tiles and
the objects' regions follow. Then `programs.segment` sees each object's crop.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Literal

import numpy as np
from jax.sharding import Mesh

from pdisco_jax.data.crops import Crop, ObjectCrop
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS
from pdisco_jax.data.images.intensity import Intensity
from pdisco_jax.data.images.photos import BYTES_PER_PIXEL, Decoded, Source, open_photo, scale_of, settled
from pdisco_jax.masks.localizer import tile_regions
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.batch_size import choose_batch_size
from pdisco_jax.pipeline.features import FeatureCache
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import HELD_BYTES, Batcher, Program, Row
from pdisco_jax.runtime.errors import UserError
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
      features: any cache of its backbone's features. Only a data set's passes read it.
    """

    def __init__(
        self,
        model: PartModel,
        mesh: Mesh,
        batch_size: int | None = None,
        features: FeatureCache | None = None,
    ) -> None:
        self.weights = devices.place(model.for_programs(), mesh)
        self.model = model.replace(params=self.weights.params)  # so that the host's copy can be freed
        self.batcher = Batcher(mesh, batch_size or choose_batch_size(self.weights, mesh))
        self.features = features
        self._view = model.network.view

    def stream(
        self,
        sources: Iterable[Source],
        whole: bool = False,
        skip_unreadable: bool = False,
        intensity: Intensity | Literal["find"] = "find",
    ) -> Iterator[PhotoResult]:
        """Each photo's result, in order, on this host alone. Its memory does not grow with their number.

        Args:
          sources: paths, PIL images or arrays. A result's `example.index` is its place among them.
          whole: whether a model that sees the centre square sees the rest too, as a mask needs. With a
            localiser it has no effect, since all that lies outside the objects' crops is background.
          skip_unreadable: whether a photo that cannot be read is logged and left out, and not raised.
          intensity: for deep images. By default it is `intensity_for` these sources.
        """
        cropped = self.crops(sources, whole, skip_unreadable, intensity)
        segmented = self._stream_pass(programs.segment, cropped, self._batcher_for(sources), skip_unreadable)
        for (example, crops), outputs in segmented:
            yield PhotoResult.of(self.model, example, crops, outputs)

    def crops(
        self,
        sources: Iterable[Source],
        whole: bool = False,
        skip_unreadable: bool = False,
        intensity: Intensity | Literal["find"] = "find",
    ) -> Iterator[Cropped]:
        """The first half of `stream`: opens each photo, and finds its objects."""
        batcher = self._batcher_for(sources)
        shown_by = self.intensity_for(sources) if intensity == "find" else intensity
        most_bytes = min(HELD_BYTES // batcher.batch_size, _MOST_HELD_BYTES)

        def open_source(place: tuple[int, Source]) -> Example:
            index, source = place
            photo = open_photo(source, self._view.size, most_bytes, shown_by)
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

    def intensity_for(self, sources: Iterable[Source]) -> Intensity:
        """The model's scale for deep images, or else theirs. An iterator cannot be read ahead to find it."""
        return self.model.intensity or (scale_of(sources) if isinstance(sources, Sequence) else "full")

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

"""The model that `pdisco_jax.load` returns."""

import collections
import dataclasses
import itertools
import operator
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Real, UInt8
from PIL import Image

from pdisco_jax.backbones.base import Params
from pdisco_jax.backbones.compute import Compute, choose_compute
from pdisco_jax.data.images.files import THREADS
from pdisco_jax.data.images.photos import Source, open_photo, settled
from pdisco_jax.inference.forward import default_batch_size
from pdisco_jax.inference.result import Prediction
from pdisco_jax.masks.measures import measured
from pdisco_jax.masks.regions import Crop, region_among
from pdisco_jax.masks.windows import Windows
from pdisco_jax.methods.head import Outputs
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.devices import BY_IMAGE, REPLICATED
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.runtime.progress import in_threads
from pdisco_jax.weights.loading import load_model
from pdisco_jax.weights.model import Model

_SMALLEST_PART = 0.001  # of the crop


class PhotoOutputs(NamedTuple):
    """One photo after the model."""

    windows: Windows | Crop
    maps: Float[np.ndarray, "windows grid grid channels"]
    outputs: Outputs  # of evaluation's crop

    def mask(self) -> Image.Image:
        return self.windows.mask(self.maps)

    @property
    def embeddings(self) -> Float[np.ndarray, "parts width"]:
        """NaN for a part that the crop does not show."""
        sizes = np.bincount(self.maps[0].argmax(axis=-1).ravel(), minlength=self.maps.shape[-1])[:-1]
        return np.where(
            sizes[:, None] > _SMALLEST_PART * self.maps[0, ..., 0].size, self.outputs.summary.parts, np.nan
        )


def pixels_program(function: Callable[[Params, Array], Any], mesh: Mesh) -> Any:
    """A function of parameters and a batch of pixels, on all devices."""
    return devices.jit(devices.per_device(function, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE))


def load(
    source: str | os.PathLike,
    precision: str = "auto",
    attention: str = "auto",
    num_devices: int = 0,
    method: str | None = None,
) -> "Predictor":
    """Opens a run, a model folder, a PyTorch checkpoint or a Hugging Face id, ready to `predict`.

    A model of your own method needs that class imported, or named here as "my_module:MyMethod".
    """
    model, path = load_model(source := os.fspath(source), method), as_path(source)
    place = str(absolute(path)) if path.exists() else source
    return Predictor(
        model,
        choose_compute(model.backbone, precision, attention),
        num_devices,
        place,
    )


class Predictor:
    """A trained model on this host's devices."""

    def __init__(self, model: Model, compute: Compute, num_devices: int, source: str) -> None:
        spec, self._mesh = model.backbone, devices.make_mesh(num_devices, local=True)
        devices.keep_compiled_programs()
        self.network, self.source = model.network(compute), source
        self.params: Params = devices.place(self.network.cast_for_matmuls(model.params), self._mesh)
        self.stored = dataclasses.replace(model, params=self.params)
        self.class_names = model.class_names or model.names_for(())
        self.concept_names = model.head.concepts
        self.part_names, self.num_parts = model.part_names, len(model.part_names)
        self.explainer = Explainer(model.head, self.part_names, self.class_names, model.exemplars)
        self.image_size = spec.image_size
        # One batch size means one program. A CPU gains nothing from a large batch, and would pay for padding.
        self._batch_size = default_batch_size(spec, self._mesh)
        if self.network.backbone.compute.chunked:
            self._batch_size = self._mesh.size * self.network.chunk_size
        self._forward = pixels_program(self.network.on_pixels, self._mesh)
        self._first_look = pixels_program(self.network.first_look, self._mesh)

    def __repr__(self) -> str:
        return f"Predictor({self.num_parts} parts, {len(self.class_names)} classes, {self.image_size} pixels)"

    def apply(self, params: Params, pixels: Real[Array, "*batch size size 3"]) -> Outputs:
        """The pure function, for `jit`, `vmap` and `grad`, of pixels from 0 to 255."""
        # Outside `shard_map`, a fused kernel cannot be laid over the several devices that `params` are on.
        plain = self.network.with_compute(dataclasses.replace(self.network.backbone.compute, attention="xla"))
        return (self.network if self._mesh.size == 1 else plain).on_pixels(params, pixels)

    def preprocess(self, images: Source | Iterable[Source]) -> UInt8[np.ndarray, "images size size 3"]:
        """The crop of each image that labels and `part_maps` come from."""
        return np.stack([windows.squares[0] for windows in _raising(self._windows(_each(images), False))])

    def maps_of(self, crops: UInt8[np.ndarray, "images size size 3"]) -> np.ndarray:
        """The part maps of crops from `preprocess`, which are taken as they are."""
        photos = (types.SimpleNamespace(squares=[crop]) for crop in crops)
        return np.stack([outputs.maps for _, (outputs,) in self._run(self._forward, photos)])

    @devices.one_blas_thread
    def predict(self, images: Source | Iterable[Source], masks: bool = False) -> Prediction:
        """Takes paths, PIL images or uint8 arrays. `masks` also outlines and measures whole photos."""
        rows, tiles = collections.defaultdict(list), list[Image.Image]()

        def row_of(photo: PhotoOutputs) -> tuple[np.ndarray, dict[str, Any]]:
            own = photo.outputs
            row: dict[str, Any] = {
                "part_maps": photo.maps[0].copy(),
                "_part_logits": np.array(own.part_logits),
                "concepts": () if own.concepts is None else 0.5 + 0.5 * np.tanh(own.concepts / 2),
                "boxes": photo.windows.box,
                "embeddings": photo.embeddings,
                "flags": self.flags_of(photo),
            }
            if masks:
                mask, measures = measured(photo.windows, photo.maps)
                row |= {"masks": mask, "pixels": measures.pixels, "colours": measures.colours}
            return photo.windows.squares[0], row

        for square, row in in_threads(row_of, self.outputs(_each(images), whole=masks), THREADS):
            for name, value in row.items():
                rows[name].append(value)
            if len(tiles) < overlays.PICTURED:
                tiles.append(Image.fromarray(square))

        def stacked(name: str, *shape: int, dtype: type = np.float32) -> np.ndarray:
            return np.array(rows[name], dtype).reshape(len(rows[name]), *shape)

        side, parts = self.network.map_side, self.num_parts
        return Prediction(
            self.class_names,
            self.part_names,
            stacked("part_maps", side, side, parts + 1),
            stacked("_part_logits", parts, len(self.class_names)) if self.network.classifies else None,
            stacked("concepts", len(self.concept_names)),
            stacked("boxes", 4),
            stacked("embeddings", parts, self.network.backbone.spec.width),
            rows["flags"],
            rows["masks"] if masks else None,
            stacked("pixels", parts, dtype=int) if masks else None,
            stacked("colours", parts, 3) if masks else None,
            self.stored.trust,
            tiles,
        )

    def flags_of(self, photo: PhotoOutputs) -> tuple[str, ...]:
        return self.stored.trust.flags(photo.maps[0], photo.outputs.summary)

    def explain(self, image: Source) -> Image.Image:
        """The predicted class's prototypes, each with its training patch, activation here and score."""
        (photo,) = self.outputs([image], whole=False)
        if not (evidence := self.explainer.evidence(photo.outputs)):
            raise UserError("This model has no prototypes to show. `predict` gives its parts' contributions.")
        return self.explainer.picture(Image.fromarray(photo.windows.squares[0]), evidence)

    def outputs(self, images: Iterable[Any], whole: bool) -> Iterator[PhotoOutputs]:
        return _raising(self.stream(images, whole))

    def stream(self, images: Iterable[Any], whole: bool) -> Iterator[PhotoOutputs | UserError]:
        """Each image in order, or why it could not be read. It holds only a few at a time."""
        for photo, own in self._run(self._forward, self._windows(images, whole)):
            yield PhotoOutputs(photo, np.stack([square.maps for square in own]), own[0]) if own else photo

    def _windows(self, images: Iterable[Any], whole: bool) -> Iterator[Any]:
        """What the model sees of each image, or why it could not be read."""
        view, sources = self.network.view, map(settled, images)
        if not self.network.second_look:
            return _attempted(lambda image: Windows.of(open_photo(image), view, whole), sources)

        def second(photo: Any, scores: list[np.ndarray]) -> Any:
            return photo.at([region_among(photo.regions, scores)], view.size) if scores else photo

        tiled = _attempted(lambda image: Crop.of(open_photo(image), view.size), sources)
        return _attempted(lambda pair: second(*pair), self._run(self._first_look, tiled))

    def _run(self, program: Any, photos: Iterator[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Each photo with the results of its squares, of which one that could not be read has none."""
        photos, again = itertools.tee(photos)
        squares = (square for photo in again for square in getattr(photo, "squares", ()))

        def run(batch: list[np.ndarray]) -> Any:
            padded = np.stack(batch + batch[-1:] * (self._batch_size - len(batch)))
            return program(self.params, devices.place(padded, self._mesh, BY_IMAGE))

        batches = iter(lambda: list(itertools.islice(squares, self._batch_size)), [])
        results = (
            jax.tree.map(operator.itemgetter(index), batch)
            for batch in map(jax.device_get, devices.streamed(run, batches, self._mesh))
            for index in range(self._batch_size)
        )
        for photo in photos:
            yield photo, list(itertools.islice(results, len(getattr(photo, "squares", ()))))


def _attempted(read: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Each item's result or UserError, in order."""

    def attempt(item: Any) -> Any:
        try:
            return read(item)
        except UserError as error:
            return error

    return in_threads(attempt, items, THREADS)


def _raising(results: Iterable[Any]) -> Iterator[Any]:
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result


def _each(images: Source | Iterable[Source]) -> Iterable[Source]:
    """One image stands for a list of one."""
    shape = getattr(images, "shape", ())
    if len(shape) in (2, 3):
        return [np.asarray(images)]
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else images

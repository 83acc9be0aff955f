"""The model that `pdisco_jax.load` returns."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Real, UInt8
from PIL import Image
from scipy.special import expit

from pdisco_jax.backbones.base import Params
from pdisco_jax.backbones.compute import Compute, choose_compute
from pdisco_jax.data.photos import Source, settled
from pdisco_jax.data.transforms import View
from pdisco_jax.inference.forward import default_batch_size
from pdisco_jax.inference.result import Prediction
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.masks.windows import Windows
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Network
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.devices import BY_IMAGE, REPLICATED
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.runtime.progress import prefetch
from pdisco_jax.weights.loading import load_model
from pdisco_jax.weights.model import Model

_THREADS = min(os.cpu_count() or 1, 16)  # each may hold a whole decoded photo


class PhotoOutputs(NamedTuple):
    """One photo after the model."""

    windows: Windows
    maps: Float[np.ndarray, "windows grid grid channels"]
    outputs: Outputs  # of evaluation's crop

    def mask(self) -> Image.Image:
        return photo_mask(self.windows.join(self.maps), self.windows.size)


def pixels_program(network: Network, mesh: Mesh) -> Any:
    """From parameters and a batch of pixels to `Outputs`, on all devices."""
    return devices.jit(devices.per_device(network.on_pixels, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE))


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
    return Predictor(model, choose_compute(model.backbone, precision, attention), num_devices, place)


class Predictor:
    """A trained model on this host's devices."""

    def __init__(self, model: Model, compute: Compute, num_devices: int, source: str) -> None:
        spec, self._mesh = model.backbone, devices.make_mesh(num_devices, local=True)
        devices.keep_compiled_programs()
        self.network, self.source = model.network(compute), source
        self.explainer = Explainer(model.head, model.exemplars)
        self.params: Params = devices.place(self.network.cast_for_matmuls(model.params), self._mesh)
        self.stored = dataclasses.replace(model, params=self.params)
        self.class_names = model.class_names or model.names_for(())
        self.concept_names = model.head.concepts
        self.num_parts: int = model.head.num_parts
        self.image_size = spec.image_size
        # One batch size means one program. A CPU gains nothing from a large batch, and would pay for padding.
        self._batch_size = default_batch_size(spec, self._mesh)
        if self.network.backbone.compute.chunked:
            self._batch_size = self._mesh.size * self.network.chunk_size
        self._forward = pixels_program(self.network, self._mesh)

    def __repr__(self) -> str:
        return f"Predictor({self.num_parts} parts, {len(self.class_names)} classes, {self.image_size} pixels)"

    def apply(self, params: Params, pixels: Real[Array, "*batch size size 3"]) -> Outputs:
        """The pure function, for `jit`, `vmap` and `grad`, of pixels from 0 to 255."""
        # Outside `shard_map`, a fused kernel cannot be laid over the several devices that `params` are on.
        plain = self.network.with_compute(dataclasses.replace(self.network.backbone.compute, attention="xla"))
        return (self.network if self._mesh.size == 1 else plain).on_pixels(params, pixels)

    def preprocess(self, images: Source | Iterable[Source]) -> UInt8[np.ndarray, "images size size 3"]:
        """Evaluation's crop of each image."""
        return np.stack([Windows.of(image, self.network.view, False).squares[0] for image in _each(images)])

    def predict(self, images: Source | Iterable[Source], masks: bool = False) -> Prediction:
        """Takes paths, PIL images or uint8 arrays. `masks` also finds the parts of each whole photo."""
        side, parts = self.network.backbone.spec.grid * self.network.head.enlargement, self.num_parts
        maps, part_logits, concepts, found, tiles = [], [], [], [], list[Image.Image]()
        for photo in self.outputs(_each(images), whole=masks):
            maps.append(photo.maps[0].copy())
            part_logits.append(np.array(photo.outputs.part_logits))
            concepts.append(() if photo.outputs.concepts is None else expit(photo.outputs.concepts))
            found += [photo.mask()] if masks else []
            if len(tiles) < overlays.PICTURED:
                tiles.append(Image.fromarray(photo.windows.squares[0]))

        def stacked(rows: list[Any], *shape: int) -> np.ndarray:
            return np.array(rows, np.float32).reshape(len(rows), *shape)

        logits = stacked(part_logits, parts, len(self.class_names)) if self.network.classifies else None
        arrays = stacked(maps, side, side, parts + 1), logits, stacked(concepts, len(self.concept_names))
        return Prediction(self.class_names, *arrays, found if masks else None, tiles)

    def explain(self, image: Source) -> Image.Image:
        """The predicted class's prototypes, each with its training patch, activation here and score."""
        (photo,) = self.outputs([image], whole=False)
        if not (evidence := self.explainer.evidence(photo.outputs)):
            raise UserError("This model has no prototypes to show. `predict` gives its parts' contributions.")
        return self.explainer.picture(Image.fromarray(photo.windows.squares[0]), evidence)

    def outputs(self, images: Iterable[Any], whole: bool) -> Iterator[PhotoOutputs]:
        for photo in self.stream(images, whole):
            if isinstance(photo, UserError):
                raise photo
            yield photo

    def stream(self, images: Iterable[Any], whole: bool) -> Iterator[PhotoOutputs | UserError]:
        """Each image in order, or why it could not be read. It holds only a few at a time."""
        read = functools.partial(_windows_or_error, view=self.network.view, whole=whole)
        with ThreadPoolExecutor(_THREADS) as pool:
            reading = prefetch((pool.submit(read, image) for image in map(settled, images)), 2 * _THREADS)
            photos, again = itertools.tee(future.result() for future in reading)
            outputs = self._run(x for photo in again if isinstance(photo, Windows) for x in photo.squares)
            for photo in photos:
                if isinstance(photo, UserError):
                    yield photo
                else:
                    own = list(itertools.islice(outputs, len(photo.squares)))
                    yield PhotoOutputs(photo, np.stack([square.maps for square in own]), own[0])

    def _run(self, squares: Iterator[np.ndarray]) -> Iterator[Outputs]:
        """The outputs of each square, and then of the last batch's padding."""

        def started() -> Iterator[Outputs]:
            while batch := list(itertools.islice(squares, self._batch_size)):
                padded = np.stack(batch + batch[-1:] * (self._batch_size - len(batch)))
                yield self._forward(self.params, devices.place(padded, self._mesh, BY_IMAGE))

        for outputs in prefetch(started()):
            yield from map(jax.device_get(outputs).of_image, range(self._batch_size))


def _windows_or_error(image: Source, view: View, whole: bool) -> Windows | UserError:
    try:
        return Windows.of(image, view, whole)
    except UserError as error:
        return error


def _each(images: Source | Iterable[Source]) -> Iterable[Source]:
    """One image stands for a list of one."""
    shape = getattr(images, "shape", ())
    if len(shape) in (2, 3):
        return [np.asarray(images)]
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else images

"""The model that `pdisco_jax.load` returns."""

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

from pdisco_jax import devices
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.data.transforms import View
from pdisco_jax.devices import BY_IMAGE, REPLICATED
from pdisco_jax.errors import UserError
from pdisco_jax.methods.head import Outputs
from pdisco_jax.methods.network import Network, Params
from pdisco_jax.prediction.result import Prediction
from pdisco_jax.prediction.windows import Source, Windows
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.training.batching import ahead, default_batch_size
from pdisco_jax.weights.model import Model

_THREADS = min(os.cpu_count() or 1, 16)  # each may hold a whole decoded photo


class Seen(NamedTuple):
    """One photo after the model."""

    windows: Windows
    maps: Float[np.ndarray, "windows grid grid channels"]
    outputs: Outputs  # of evaluation's crop


def pixels_program(network: Network, mesh: Mesh) -> Any:
    """From parameters and a batch of pixels to `Outputs`, on all devices."""
    return devices.jit(devices.per_device(network.on_pixels, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE))


class Predictor:
    def __init__(
        self, model: Model, precision: str = "auto", attention: str = "auto", num_devices: int = 0
    ) -> None:
        spec, self._mesh = model.backbone, devices.make_mesh(num_devices)
        devices.keep_compiled_programs()
        self._network = model.network(choose_compute(spec, precision, attention))
        self.explainer = Explainer(model.head, model.exemplars)
        self.params: Params = devices.place(self._network.cast_for_products(model.params), self._mesh)
        self.class_names = model.class_names or tuple(map(str, range(model.head.num_classes)))
        self.concept_names = model.head.concepts
        self.num_parts: int = model.head.num_parts
        self.image_size = spec.image_size
        # One batch size means one program. A CPU gains nothing from a large batch, and would pay for padding.
        self._batch_size = default_batch_size(spec, self._mesh)
        if self._network.backbone.compute.in_pieces:
            self._batch_size = self._mesh.size * self._network.piece_size
        self._forward = pixels_program(self._network, self._mesh)

    def __repr__(self) -> str:
        return f"Predictor({self.num_parts} parts, {len(self.class_names)} classes, {self.image_size} pixels)"

    def apply(self, params: Params, pixels: Real[Array, "*batch size size 3"]) -> Outputs:
        """The pure function, for `jit`, `vmap` and `grad`, of pixels from 0 to 255."""
        # Outside `shard_map`, a fused kernel cannot be laid over the several devices that `params` are on.
        network = self._network if self._mesh.size == 1 else self._network.with_attention("xla")
        return network.on_pixels(params, pixels)

    def preprocess(self, images: Source | Iterable[Source]) -> UInt8[np.ndarray, "images size size 3"]:
        """Evaluation's crop of each image."""
        return np.stack([Windows.of(image, self._network.view, False).squares[0] for image in _each(images)])

    def predict(self, images: Source | Iterable[Source], masks: bool = False) -> Prediction:
        """Takes paths, PIL images or uint8 arrays. `masks` also finds the parts of each whole photo."""
        side, channels = self._network.map_side, self.num_parts + 1
        maps = [np.empty((0, side, side, channels), np.float32)]
        part_logits = [np.empty((0, self.num_parts, len(self.class_names)), np.float32)]
        concepts: list[np.ndarray] = [np.empty((0, len(self.concept_names)), np.float32)]
        found, tiles = [], list[Image.Image]()
        for seen in self.stream(_each(images), whole=masks):
            if isinstance(seen, UserError):
                raise seen
            maps.append(seen.maps[:1].copy())
            part_logits.append(np.array(seen.outputs.part_logits[None]))
            concepts.append(
                np.empty((1, 0)) if seen.outputs.concepts is None else expit(seen.outputs.concepts[None])
            )
            if masks:
                found.append(overlays.part_mask(seen.windows.join(seen.maps), seen.windows.size))
            if len(tiles) < overlays.PICTURED:
                tiles.append(Image.fromarray(seen.windows.squares[0]))
        arrays = np.concatenate(maps), np.concatenate(part_logits)
        return Prediction(
            self.class_names,
            *arrays,
            found if masks else None,
            tiles,
            np.concatenate(concepts),
            self._network.head.classifies,
        )

    def explain(self, image: Source) -> Image.Image:
        """The predicted class's prototypes, each with its training patch, activation here and score."""
        (seen,) = self.stream([image], whole=False)
        if isinstance(seen, UserError):
            raise seen
        if not (evidence := self.explainer.evidence(seen.outputs)):
            raise UserError("This model has no prototypes to show. `predict` gives its parts' contributions.")
        return self.explainer.picture(Image.fromarray(seen.windows.squares[0]), evidence)

    def stream(self, images: Iterable[Source], whole: bool) -> Iterator[Seen | UserError]:
        """Each image in order, or why it could not be read. It holds only a few at a time."""
        read = functools.partial(_windows_or_error, view=self._network.view, whole=whole)
        with ThreadPoolExecutor(_THREADS) as pool:
            reading = ahead((pool.submit(read, image) for image in map(_settled, images)), 2 * _THREADS)
            photos, again = itertools.tee(future.result() for future in reading)
            outputs = self._run(x for photo in again if isinstance(photo, Windows) for x in photo.squares)
            for photo in photos:
                if isinstance(photo, UserError):
                    yield photo
                else:
                    own = list(itertools.islice(outputs, len(photo.squares)))
                    yield Seen(photo, np.stack([square.maps for square in own]), own[0])

    def _run(self, squares: Iterator[np.ndarray]) -> Iterator[Outputs]:
        """The outputs of each square, and then of the last batch's padding."""

        def started() -> Iterator[Outputs]:
            while batch := list(itertools.islice(squares, self._batch_size)):
                padded = np.stack(batch + batch[-1:] * (self._batch_size - len(batch)))
                yield self._forward(self.params, devices.place(padded, self._mesh, BY_IMAGE))

        for outputs in ahead(started()):
            yield from map(jax.device_get(outputs).of_image, range(self._batch_size))


def _settled(image: Source) -> Source:
    """Pillow reads lazily, which threads must not do at once to an image that is listed twice."""
    if isinstance(image, Image.Image):
        image.load()
        image.getexif()
    return image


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

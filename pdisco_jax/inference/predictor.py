"""The model that `pdisco_jax.load` returns."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Real, UInt8
from PIL import Image

from pdisco_jax.backbones.base import Params
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS
from pdisco_jax.data.images.photos import Source
from pdisco_jax.data.images.scientific import is_deep
from pdisco_jax.inference.result import Prediction
from pdisco_jax.masks.measures import Measures, measure
from pdisco_jax.methods.head import Outputs
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.runtime.threads import in_threads
from pdisco_jax.weights.loading import load_model


def load(
    source: str | os.PathLike,
    precision: str = "auto",
    attention: str = "auto",
    num_devices: int = 0,
    method: str | None = None,
) -> "Predictor":
    """Opens a model, ready to `predict`.

    Args:
      source: a run, a model folder, a PyTorch checkpoint or a Hugging Face id.
      precision: as `model.precision`.
      attention: as `model.attention`.
      num_devices: how many of this host's to use. 0 is all.
      method: "my_module:MyMethod", for a model of your own method whose class is not imported yet.
    """
    source = os.fspath(source)
    model, path = load_model(source, method), as_path(source)
    devices.keep_compiled_programs()
    model = model.with_compute(choose_compute(model.network.spec, precision, attention))
    return Predictor(model, num_devices, str(absolute(path)) if path.exists() else source)


class Predictor:
    """A trained model on this host's devices.

    Attributes:
      class_names: their numbers, if the model holds no names.
      part_names: part k is at index k - 1.
      num_parts: K.
      concept_names: of a concept bottleneck.
      image_size: the side of a crop, in pixels.
      params: the network's parameters, for `apply`.
      source: where it was loaded from.
      model: the model itself.
      runner: runs it on photos.
    """

    def __init__(self, model: PartModel, num_devices: int, source: str) -> None:
        self.runner = Runner(model, devices.make_mesh(num_devices, local=True))
        self.model, self.source = self.runner.model, source
        self.params: Params = self.model.params
        self.class_names = model.class_names or model.names_for(())
        self.part_names, self.num_parts = model.part_names, model.num_parts
        self.concept_names = model.network.head.concepts
        self.image_size = model.network.spec.image_size

    def __repr__(self) -> str:
        return f"Predictor({self.num_parts} parts, {len(self.class_names)} classes, {self.image_size} pixels)"

    @devices.one_blas_thread
    def predict(self, images: Source | Iterable[Source], masks: bool = False) -> Prediction:
        """Labels photos and finds their parts.

        Args:
          images: one or many paths, PIL images or uint8 arrays of `[height, width, 3]`, of any sizes.
          masks: whether also to outline and measure the parts in each whole photo.
        """
        results = self.runner.stream(_as_many(images), whole=masks)
        rows = list(in_threads(lambda result: self._row(result, masks), results, THREADS))

        def stacked(values: Iterable[np.ndarray], *shape: int, dtype: type = np.float32) -> np.ndarray:
            """The shape is given, so that it is right for no images too."""
            return np.array(list(values), dtype).reshape(len(rows), *shape)

        network, side, parts = self.model.network, self.model.map_side, self.num_parts
        measures = [row.measures for row in rows if row.measures]
        part_logits = None
        if network.classifies:
            part_logits = stacked((row.part_logits for row in rows), parts, len(self.class_names))
        return Prediction(
            class_names=self.class_names,
            part_names=self.part_names,
            part_maps=stacked((row.part_maps for row in rows), side, side, parts + 1),
            concepts=stacked((row.concepts for row in rows), len(self.concept_names)),
            boxes=stacked((row.box for row in rows), 4),
            embeddings=stacked((row.embeddings for row in rows), parts, network.spec.width),
            flags=[row.flags for row in rows],
            masks=[row.mask for row in rows if row.mask] if masks else None,
            pixels=stacked((x.pixels for x in measures), parts, dtype=int) if masks else None,
            colours=stacked((x.colours for x in measures), parts, 3) if masks else None,
            _part_logits=part_logits,
            _calibration=self.model.calibration,
            _tiles=[row.tile for row in rows if row.tile],
        )

    def preprocess(self, images: Source | Iterable[Source]) -> UInt8[np.ndarray, "images size size 3"]:
        """The crop of each image that labels and `part_maps` come from."""
        cropped = self.runner.crops(_as_many(images))
        return np.stack([crops[0].pixels(example.image)[0] for example, crops in cropped])

    def apply(self, params: Params, pixels: Real[Array, "*batch size size 3"]) -> Outputs:
        """The pure function, for `jit`, `vmap` and `grad`, of crops whose pixels run from 0 to 255."""
        side, leading = self.image_size, pixels.shape[:-3]
        if pixels.shape[-3:] != (side, side, 3):
            raise UserError(f"The model takes pixels of shape [..., {side}, {side}, 3], not {pixels.shape}.")
        model = self.model.replace(params=params)
        if self.runner.batcher.mesh.size > 1:  # Outside `shard_map`, a fused kernel cannot span devices.
            model = model.with_compute(dataclasses.replace(model.network.backbone.compute, attention="xla"))
        outputs = model.segment(model.network.normalisation(pixels.reshape(-1, side, side, 3)))
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), outputs)

    def explain(self, image: Source) -> Image.Image:
        """The predicted class's prototypes, each with its training patch, activation here and score."""
        (result,) = self.runner.stream([image])
        explainer = Explainer.of(self.model)
        evidence = explainer.evidence(result.main.outputs)
        if evidence is None:
            raise UserError("This model has no prototypes to show. `predict` gives its parts' contributions.")
        return explainer.picture(result.square(), evidence)

    def _row(self, result: PhotoResult, with_mask: bool) -> "_Row":
        found, outputs, (width, height) = result.main, result.main.outputs, result.example.image.size()
        mask = measures = None
        if with_mask:
            with DECODED_PIXELS.reserve(width * height):
                photo = result.example.image.decode()
                mask = result.mask(photo)
                measures = measure(mask, photo, self.num_parts)
        concepts = np.zeros(0) if outputs.concepts is None else 0.5 + 0.5 * np.tanh(outputs.concepts / 2)
        return _Row(
            part_maps=found.maps[0].copy(),  # A view would keep more than these alive.
            part_logits=np.array(outputs.part_logits),
            concepts=concepts,
            box=np.multiply(found.crop.region, (width, height, width, height)),
            embeddings=found.embeddings,
            flags=found.flags(self.model.calibration),
            mask=mask,
            measures=measures,
            tile=overlays.tile_of(result) if result.example.index < overlays.PICTURED else None,
        )


class _Row(NamedTuple):
    """One photo's share of a `Prediction`."""

    part_maps: Float[np.ndarray, "side side channels"]
    part_logits: Float[np.ndarray, "parts classes"]
    concepts: Float[np.ndarray, " concepts"]
    box: Float[np.ndarray, " 4"]
    embeddings: Float[np.ndarray, "parts width"]
    flags: tuple[str, ...]
    mask: Image.Image | None
    measures: Measures | None
    tile: overlays.Tile | None


def _as_many(images: Source | Iterable[Source]) -> Iterable[Source]:
    """One image stands for a list of one."""
    if len(getattr(images, "shape", ())) in (2, 3):
        return [np.asarray(images)]
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if isinstance(images, Sequence):
        return images
    # Paths and deep images are listed, so that they can share a scale. Others may be too many to hold.
    rest = iter(images)
    first = list(itertools.islice(rest, 1))
    is_listed = any(isinstance(image, str | os.PathLike) or is_deep(image) for image in first)
    return [*first, *rest] if is_listed else itertools.chain(first, rest)

"""A prepared TFDS data set in ArrayRecord format, read without TensorFlow."""

import functools
from typing import Any

from etils import epath

from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.runtime.errors import UserError


def read(root: epath.Path) -> Dataset:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(root)
    except Exception as error:  # TFDS passes on the errors of JSON, protobuf and its own checks.
        raise UserError(f"Cannot read the TFDS data set {root} ({error}). Prepare it again.") from error
    info = builder.info
    if not any(root.glob("*.array_record-*")):
        raise UserError(f"{root} has no ArrayRecord files. Prepare it with file_format='array_record'.")
    if not {"image", "label"} <= set(info.features.keys()) or not hasattr(info.features["label"], "names"):
        raise UserError(f"The TFDS data set {root} needs an `image` and a ClassLabel called `label`.")

    def examples(split: str) -> list[Example]:
        if split not in info.splits:
            return []
        # TFDS would decode with OpenCV where that is installed, so results would differ by machine.
        records = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
        labels = (int(records[index]["label"]) for index in range(len(records)))
        return [
            Example(name, label, ImageFile(f"{name} of {root}", functools.partial(_image_of, records, index)))
            for index, label in enumerate(labels)
            if label >= 0  # some test splits hide their labels as -1
            for name in [f"{split}[{index}]"]
        ]

    train, validation, test = examples("train"), examples("validation") or examples("val"), examples("test")
    if not test:  # as in ImageNet, whose validation split is what results are reported on
        validation, test = [], validation
    return Dataset("TFDS", tuple(info.features["label"].names), train, validation, test)


def _image_of(records: Any, index: int) -> bytes:
    return records[index]["image"]

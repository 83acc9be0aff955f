"""Conversion as a table: each of our parameters, its PyTorch key, and how its axes differ."""

import dataclasses

import numpy as np

from pdisco_jax.backbones.base import Params
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.weights.tensors import Tensors


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    key: str
    torch_shape: tuple[int, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None  # PyTorch's axes in our order, where that differs

    def from_torch(self, tensor: np.ndarray) -> np.ndarray:
        ordered = tensor.transpose(self.axes) if self.axes else tensor
        return np.ascontiguousarray(ordered.reshape(self.shape), np.float32)

    def to_torch(self, param: np.ndarray) -> np.ndarray:
        if not self.axes:
            return param.reshape(self.torch_shape)
        ordered = param.reshape([self.torch_shape[axis] for axis in self.axes])
        return ordered.transpose(np.argsort(self.axes).tolist())


def vector(name: str, key: str, length: int) -> Row:
    return Row(name, key, (length,), (length,))


def matrix(name: str, key: str, rows: int, columns: int) -> Row:
    """PyTorch holds the transpose."""
    return Row(name, key, (columns, rows), (rows, columns), axes=(1, 0))


def norm(name: str, key: str, width: int) -> list[Row]:
    return [vector(f"{name}/scale", f"{key}.weight", width), vector(f"{name}/bias", f"{key}.bias", width)]


def dense(name: str, key: str, inputs: int, outputs: int) -> list[Row]:
    return [
        matrix(f"{name}/kernel", f"{key}.weight", inputs, outputs),
        vector(f"{name}/bias", f"{key}.bias", outputs),
    ]


def kernel(name: str, key: str, side: int, inputs: int, outputs: int) -> Row:
    """A convolution's."""
    return Row(
        f"{name}/kernel",
        f"{key}.weight",
        (outputs, inputs, side, side),
        (side, side, inputs, outputs),
        (2, 3, 1, 0),
    )


def in_backbone(table: list[Row]) -> list[Row]:
    return [dataclasses.replace(row, name=f"backbone/{row.name}") for row in table]


def from_torch(table: list[Row], tensors: Tensors) -> Params:
    """Every key must be in the table, and the reverse. All faults are reported together."""
    shapes = {row.key: row.torch_shape for row in table}
    faults = {
        "unknown keys": tensors.keys() - shapes.keys(),
        "missing keys": shapes.keys() - tensors.keys(),
        "wrong shapes": {
            f"{key} is {tensors[key].shape} and not {shape}"
            for key, shape in shapes.items()
            if key in tensors and tensors[key].shape != shape
        },
    }
    if listed := [f"{kind}: {some_of(keys, 20)}" for kind, keys in faults.items() if keys]:
        raise UserError(f"The checkpoint does not fit its architecture; {'; '.join(listed)}.")
    return {row.name: row.from_torch(tensors[row.key]) for row in table}


def to_torch(table: list[Row], params: Params) -> Tensors:
    return {row.key: row.to_torch(np.asarray(params[row.name])) for row in table}


def side_of(tensors: Tensors, key: str, axis: int) -> int:
    """One dimension of a tensor that the architecture is read from."""
    if key not in tensors or tensors[key].ndim <= axis:
        raise UserError(f"The checkpoint has no usable {key}. Its keys are {some_of(tensors)}.")
    return tensors[key].shape[axis]

"""TesNet (Wang et al., ICCV 2021): ProtoPNet, with each class's prototypes an orthonormal basis."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from pdisco_jax.backbones.base import Grid, Grids, Params
from pdisco_jax.methods.base import Scalar, Stage
from pdisco_jax.methods.baselines.protopnet import ProtoPNet, ProtoPNetHead
from pdisco_jax.methods.head import FULL, Outputs, unit
from pdisco_jax.methods.per_class import Prototypes, Similarities, cosines


class TesNetHead(ProtoPNetHead):
    adapter_widths: ClassVar[tuple[int, ...]] = (64, 64)

    def distances(self, patches: Grid) -> Similarities:
        return -cosines(patches, self.prototypes)

    def activations(self, patches: Grid) -> Similarities:
        return jnp.einsum("bhwd,ckd->bhwck", patches, unit(self.prototypes), precision=FULL)


def orthonormality(prototypes: Prototypes) -> Scalar:
    gram = jnp.matmul(prototypes, prototypes.mT, precision=FULL)
    return jnp.abs(gram - jnp.eye(gram.shape[-1])).sum()


def subspace_distance(prototypes: Prototypes) -> Scalar:
    """The summed distance between every two classes' projection matrices, without building them."""
    overlaps = jnp.sum(jnp.einsum("akd,bld->abkl", prototypes, prototypes, precision=FULL) ** 2, axis=(2, 3))
    a, b = np.triu_indices(len(prototypes), 1)
    squares = overlaps.diagonal()[a] + overlaps.diagonal()[b] - 2 * overlaps[a, b]
    return jnp.sqrt(jnp.maximum(squares, 1e-12) / 2).sum()


class TesNet(ProtoPNet):
    head_type: ClassVar[type[ProtoPNetHead]] = TesNetHead
    settings = {"loss.orthonormality": 1e-4, "loss.subspace": 1e-7, "train.epochs": 15}

    def constrain(self, trained: Params) -> Params:
        return trained | {"head/prototypes": unit(trained["head/prototypes"])}

    def other_terms(self, params: Params, grids: Grids, outputs: Outputs, stage: Stage) -> dict[str, Scalar]:
        prototypes = params["head/prototypes"]
        own = {"orthonormality": orthonormality(prototypes), "subspace": -subspace_distance(prototypes)}
        return super().other_terms(params, grids, outputs, stage) | own

"""EvalProtoPNet (Huang et al., ICCV 2023): TesNet's scores summed by class, with aligned features."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdisco_jax.backbones.base import Grid, Grids, Params
from pdisco_jax.methods.base import Scalar, Stage
from pdisco_jax.methods.baselines.tesnet import TesNet, TesNetHead, orthonormality
from pdisco_jax.methods.head import FULL, Outputs, unit
from pdisco_jax.methods.per_class import Peaks, at_peaks

_MARGIN = 0.1


class EvalProtoPNetHead(TesNetHead):
    adapter_widths: ClassVar[tuple[int, ...]] = (64,)

    def scores(self, peaks: Peaks) -> Peaks:
        return self.aggregate(peaks)


def alignment(deep: Grid, shallow: Grid, activations: Float[Array, "batch grid grid parts"]) -> Scalar:
    """Each prototype's patch relates to the image's others in deep features as it does in shallow ones."""

    def relations(grid: Grid) -> Array:
        return jnp.einsum("bkd,bhwd->bkhw", at_peaks(unit(grid), activations), unit(grid), precision=FULL)

    return jax.nn.relu(jnp.abs(relations(deep) - jax.lax.stop_gradient(relations(shallow))) - _MARGIN).mean()


class EvalProtoPNet(TesNet):
    head_type = EvalProtoPNetHead
    adapting = ("adapter", "prototypes", "classifier")
    settings = {
        "loss.alignment": 0.5,
        "loss.sparsity": None,
        "loss.subspace": None,
        "optimizer.drop_every": 3,
        "optimizer.drop_to": 0.2,
        "optimizer.rates.classifier": 1e-6,
        "train.epochs": 7,
        "train.project_after": 0,
        "train.epochs_after_projection": 0,
    }

    def other_terms(self, params: Params, grids: Grids, outputs: Outputs, stage: Stage) -> dict[str, Scalar]:
        assert outputs.activations is not None
        aligned = alignment(grids.tokens, grids.shallow, outputs.activations) * (stage.name != "warm-up")
        return {"orthonormality": orthonormality(params["head/prototypes"]), "alignment": aligned}

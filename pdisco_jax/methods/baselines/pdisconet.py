"""PDiscoNet (van der Klis et al., ICCV 2023): PDiscoFormer's ancestor. Its configs choose its losses."""

from jaxtyping import Array, Float

from pdisco_jax.errors import UserError
from pdisco_jax.methods.head import Embeddings, Maps, Outputs
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.head import pool
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer

_BORDER = 2  # cells


class PDiscoNet(PDiscoFormer):
    """As PDiscoFormer's authors run it."""

    def kept_apart(self, outputs: Outputs, tokens: Array) -> Embeddings:
        return pool(outputs.maps, tokens)  # before the modulation


class OriginalPDiscoNet(PDiscoNet):
    @property
    def reach(self) -> float:
        return 50

    def peaks(self, maps: Maps) -> Float[Array, "batch channels"]:
        """Away from the border, and for the background too."""
        if maps.shape[1] < 2 * _BORDER + 3:
            raise UserError(
                "PDiscoNet's presence loss needs a grid of 7 cells or more. Raise data.image_size."
            )
        return losses.peaks(maps[:, _BORDER:-_BORDER, _BORDER:-_BORDER])

"""How undecided the maps are."""

from typing import Self

from clu.metrics import Average
from jax.scipy.special import entr

from pdisco_jax.metrics.agreement import Maps
from pdisco_jax.metrics.state import Scores, State


class MapEntropy(State):
    nats: Average

    @classmethod
    def of(cls, maps: Maps) -> Self:
        return cls(Average.from_model_output(entr(maps).sum(axis=-1).mean(axis=(1, 2))))

    def compute(self) -> Scores:
        return {"map_entropy": float(self.nats.compute())}

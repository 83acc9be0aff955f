"""Accuracy on classes and on concepts."""

from typing import Self

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jaxtyping import Array, Float, Int

from pdisco_jax.metrics.state import Scores, State


class Accuracy(State):
    top1: Average
    top5: Average
    right_by_class: Int[Array, " classes"]
    seen_by_class: Int[Array, " classes"]

    @classmethod
    def of(cls, logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Self:
        classes = logits.shape[-1]
        hits = jax.lax.top_k(logits, min(5, classes))[1] == labels[:, None]
        is_class = labels[:, None] == jnp.arange(classes)
        return cls(
            top1=Average.from_model_output(100.0 * hits[:, 0]),
            top5=Average.from_model_output(100.0 * hits.any(axis=1)),
            right_by_class=(is_class & hits[:, :1]).sum(axis=0),
            seen_by_class=is_class.sum(axis=0),
        )

    def compute(self) -> Scores:
        present = self.seen_by_class > 0
        mean = float(100 * (self.right_by_class[present] / self.seen_by_class[present]).mean())
        top1, top5 = float(self.top1.compute()), float(self.top5.compute())
        return {"top1": top1, "top5": top5, "class_mean_top1": mean}


class ConceptAccuracy(State):
    right: Average

    @classmethod
    def of(cls, logits: Float[Array, "batch concepts"], present: Array) -> Self:
        return cls(Average.from_model_output(100 * ((logits > 0) == present).mean(axis=1)))

    def compute(self) -> Scores:
        return {"concept_accuracy": float(self.right.compute())}

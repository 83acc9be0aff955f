"""How a backbone runs on this machine: its precision, and an attention kernel that has been checked."""

import dataclasses
import logging
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdisco_jax.backbones.attention import KERNELS, Kernel, xla_attention
from pdisco_jax.config.settings import check_setting
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.hardware import cpu_has_bfloat16

log = logging.getLogger(__name__)

# bfloat16's rounding stays under 1%. Attending to one token of padding gives far more on the probe.
_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True)
class Compute:
    precision: str = "float32"
    attention: str = "xla"
    remat: bool = False
    # A CPU waits for memory more than for arithmetic, so it takes an image or two at a time, which stay
    # in its cache, and recomputes more in the backward pass.
    chunked: bool = False
    float8: bool = False  # for the dense layers' operands, beside a `precision` of bfloat16

    @property
    def name(self) -> str:
        """As `model.precision` has it."""
        return "float8" if self.float8 else self.precision


def choose_compute(
    spec: Any, precision: str = "auto", attention: str = "auto", remat: bool = False
) -> Compute:
    """Resolves the `auto` settings for a backbone's `Spec`, and logs the choice."""
    check_setting("model.precision", precision)
    check_setting("model.attention", attention)
    platform = jax.default_backend()
    if precision == "auto":
        gains = platform != "cpu" or spec.heads  # A CPU has no fast convolutions in bfloat16.
        precision = "bfloat16" if gains and _has_bfloat16(platform) else "float32"
    if float8 := precision == "float8":
        precision = "bfloat16"
        if not spec.heads:
            raise UserError("float8 is for a ViT. Use precision=auto.")
    fused = {"gpu": "cudnn", "tpu": "pallas"}.get(platform, "xla") if precision == "bfloat16" else "xla"
    kernel = "xla" if not spec.heads else fused if attention == "auto" else attention
    shape = spec.tokens, spec.heads, spec.head_size
    if kernel != "xla" and (fault := find_fault(KERNELS[kernel], precision, *shape)):
        if attention != "auto":
            raise UserError(f"{kernel} attention does not work here: {fault}. Use attention=auto.")
        log.warning("Not using %s attention: %s.", kernel, fault)
        kernel = "xla"
    compute = Compute(precision, kernel, remat, platform == "cpu", float8)
    log.info("Precision: %s.%s", compute.name, f" Attention: {kernel}." if spec.heads else "")
    return compute


def _has_bfloat16(platform: str) -> bool:
    """NVIDIA's cards before Ampere, such as the T4 and the V100, only emulate it."""
    if platform == "gpu":
        level = str(getattr(jax.local_devices()[0], "compute_capability", ""))
        return not re.fullmatch(r"[0-7]\.\d", level)
    return platform != "cpu" or cpu_has_bfloat16()


def find_fault(kernel: Kernel, precision: str, tokens: int, heads: int, head_size: int = 64) -> str | None:
    """Compares a kernel's output and gradients with XLA's in float32, and says what is wrong, if anything."""
    probe = np.random.default_rng(0).normal(size=(4, 2, tokens, heads, head_size))
    # One feature lowers every real score by 8, so that unmasked padding, which scores 0, stands out.
    probe[0, ..., 0], probe[1, ..., 0] = 8, -8
    probe = probe.astype(jnp.dtype(precision))

    def output_and_gradients(attend: Kernel, probe: np.ndarray) -> list[np.ndarray]:
        @jax.jit
        def run(query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
            output, pull_back = jax.vjp(attend, query, key, value)
            return [attend(query, key, value), output, *pull_back(cotangent)]

        return [np.asarray(result, np.float32) for result in run(*probe)]

    try:
        results = output_and_gradients(kernel, probe)
    except Exception as error:  # Drivers, compilers and JAX's own checks each raise their own types.
        return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
    expected = output_and_gradients(xla_attention, probe.astype(np.float32))
    names = ("output", "output in training", "query gradient", "key gradient", "value gradient")
    for name, result, truth in zip(names, results, expected, strict=True):
        error_share = np.linalg.norm(result - truth) / np.linalg.norm(truth)
        if not error_share < _TOLERANCE:
            return f"its {name} differs from XLA's by {error_share:.0%}"
    return None

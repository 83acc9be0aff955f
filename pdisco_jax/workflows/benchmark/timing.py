"""Clocks for work that the devices do after the call has returned."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pdisco_jax.backbones.matmul import precision_for, wide_matmul

_MATMUL_SIDES = {"cpu": 2048, "gpu": 8192, "tpu": 8192}


@dataclasses.dataclass(frozen=True)
class Clock:
    """Repeats a measurement, with as many calls in each repeat as fill the time."""

    seconds: float = 5.0
    repeats: int = 5

    def rates(self, call: Callable[[], Any], items: float) -> list[float]:
        """Items a second in each repeat, after one call to warm up."""
        calls = max(round(self.seconds / self.repeats / _time(call, 1)), 1)
        return [calls * items / _time(call, calls) for _ in range(self.repeats)]


def _time(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - start


def spread(rates: list[float]) -> dict[str, float]:
    return {"images_per_second": statistics.median(rates), "slowest": min(rates), "fastest": max(rates)}


def compile_timed(function: Any, *inputs: Any) -> tuple[Any, dict[str, float]]:
    """The program of a jitted function, with its compile time and the memory it needs on a device."""
    start = time.perf_counter()
    program = function.lower(*inputs).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return program, {"compile_seconds": seconds, "peak_bytes": held + memory.temp_size_in_bytes}


def matmul_rate(precision: str, clock: Clock) -> float:
    """The best FLOP/s of one device on a large matmul."""
    side, dtype = _MATMUL_SIDES[jax.default_backend()], jnp.dtype(precision)
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)  # zeros would draw less power
    narrow = functools.partial(jnp.matmul, precision=precision_for(dtype))
    multiply = jax.jit(wide_matmul if jax.default_backend() == "cpu" else narrow)
    multiply(matrix, matrix).block_until_ready()
    brief = dataclasses.replace(clock, seconds=min(clock.seconds, 1.0))
    return max(brief.rates(lambda: multiply(matrix, matrix), 2 * side**3))

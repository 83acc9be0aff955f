"""The one-axis device mesh, and how functions and arrays are laid over it."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from threadpoolctl import threadpool_limits

from pdisco_jax.runtime import files, hardware, hosts
from pdisco_jax.runtime.errors import UserError

# For host work beside a model. NumPy's idle BLAS threads would spin, and take cores from it.
one_blas_thread = threadpool_limits.wrap(1, "blas")

BATCH_AXIS = "batch"
REPLICATED = PartitionSpec()
BY_IMAGE = PartitionSpec(BATCH_AXIS)


def make_mesh(num_devices: int = 0, local: bool = False) -> Mesh:
    """A mesh over the first `num_devices` devices, or over all of them for 0. `local` keeps to this host."""
    _refuse_idle_accelerator()
    if local and hosts.are_several():
        return Mesh(np.array(jax.local_devices()), (BATCH_AXIS,))
    available = sorted(jax.devices(), key=lambda device: device.process_index)  # as `hosts.own_share` expects
    if hosts.are_several() and num_devices not in (0, len(available)):
        raise UserError(f"Several hosts use all their {len(available)} devices. Leave the device count at 0.")
    if not 0 <= num_devices <= len(available):
        raise UserError(f"{num_devices} devices were asked for, but JAX sees {len(available)}. Use 0.")
    return Mesh(np.array(available[: num_devices or None]), (BATCH_AXIS,))


def _refuse_idle_accelerator() -> None:
    gpus_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    cpu_was_chosen = jax.config.values["jax_platforms"] == "cpu" or gpus_are_hidden
    if jax.default_backend() == "cpu" and not cpu_was_chosen and (extra := hardware.accelerator_extra()):
        raise UserError(
            f"This machine has a {extra.rstrip('0123456789').upper()} device, but JAX sees only the CPU. "
            f"Install the '{extra}' extra (`make setup` does), or set JAX_PLATFORMS=cpu to use the CPU on "
            "purpose."
        )


def describe(mesh: Mesh) -> str:
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has one already."""
    # Only process 0 writes the cache. A GPU host that misses it would wait for the others to share
    # autotuning.
    if hosts.are_several() and jax.default_backend() == "gpu":
        return
    folder = files.cache_dir() / "compiled"
    if jax.config.values["jax_compilation_cache_dir"] is None and files.is_writable(folder):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def per_device(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    # Pallas kernels need check_vma=False. The setting decides which gradient forms are right, so every
    # platform shares it. Under it, the mean over devices of each one's gradient is the true gradient.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def jit(function: Callable[..., Any], **options: Any) -> jax.stages.Wrapped:
    """`jax.jit` with the compiler options that suit a backbone."""
    # XLA's own matmuls take long to tune, and keep cuBLAS from fusing biases and GELU into its faster ones.
    tuned = {"xla_gpu_enable_triton_gemm": False} if jax.default_backend() == "gpu" else None
    return jax.jit(function, compiler_options=tuned, **options)


def memory_pool(mesh: Mesh) -> int | None:
    """The bytes that JAX may use on the smallest of this host's devices, or None on a CPU."""
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in mesh.local_devices]
    return min(limits) or None


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


def place[Tree](tree: Tree, mesh: Mesh, spec: PartitionSpec = REPLICATED) -> Tree:
    """With several hosts, each gives its own share of what is laid over devices."""
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(jax.tree.map(_on_this_host, tree), sharding)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree)


def _on_this_host(array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """This host's copy of an array that every host holds, such as a parameter in training."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return array.addressable_data(0)
    return array

"""XLA has a bfloat16 matmul on CPUs for some layouts only, and fails at run time on others."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.transformer import Block, apply_block, init_block
from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.runtime import batching, devices
from pdisco_jax.runtime.batching import in_streams
from tests.helpers import cosine


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("batch", "grid", "heads", "rotary"), [(1, 1, 1, False), (1, 9, 1, True), (2, 16, 3, False)]
)
def test_a_blocks_bfloat16_gradients_follow_float32s_also_under_vmap(batch, grid, heads, rotary):
    spec = ViTSpec(width=64 * heads, depth=1, mlp_width=96, grid=grid, rotary=rotary, swiglu=rotary)
    streams = jax.random.normal(jax.random.key(0), (2, batch, spec.tokens, spec.width))
    params = init_block(Block(spec, Compute()), jax.random.key(1))

    def gradients(compute):
        def loss(params, stream):
            return jnp.sin(apply_block(Block(spec, compute), params, stream)[0]).sum()

        return jax.grad(loss, (0, 1))

    exact, rounded = gradients(Compute()), gradients(Compute("bfloat16", chunked=True))
    expected = jax.tree.leaves(jax.jit(exact)(params, streams[0]))
    mapped = jax.tree.map(lambda x: x[0], jax.jit(jax.vmap(rounded, (None, 0)))(params, streams))
    for found in (jax.jit(rounded)(params, streams[0]), mapped):
        assert min(map(cosine, jax.tree.leaves(found), expected)) > 0.999


def test_one_cpu_takes_batches_side_by_side_and_keeps_their_order(monkeypatch):
    monkeypatch.setattr(batching, "CORES", 2)
    together = threading.Barrier(2, timeout=60)

    def run(batch):
        if batch:
            together.wait()
        return jnp.square(batch)

    np.testing.assert_equal(
        np.array(list(in_streams(lambda x: jax.block_until_ready(run(x)), range(9), devices.make_mesh(1)))),
        np.arange(9) ** 2,
    )

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdisco_jax import UserError
from pdisco_jax.runtime import batching
from pdisco_jax.runtime.batching import HELD_BYTES, Batcher
from pdisco_jax.runtime.devices import make_mesh


def scaled(factor, batch):
    return {"x": factor * batch["x"]}


def items_with(counts):
    return (
        (item, [{"x": np.int32(100 * item + row)} for row in range(count)])
        for item, count in enumerate(counts)
    )


def run(batcher, counts, **options):
    results = batcher.map(scaled, np.int32(2), items_with(counts), **options)
    return [(item, [int(output["x"]) for output in outputs]) for item, outputs in results]


def expected(counts):
    return [(item, [2 * int(row["x"]) for row in rows]) for item, rows in items_with(counts)]


@given(st.lists(st.integers(1, 9), max_size=12), st.sampled_from([1, 3, 8]), st.sampled_from([1, 4]))
def test_every_item_gets_its_own_rows_in_order(counts, batch_size, devices):
    assert run(Batcher(make_mesh(devices), batch_size), counts) == expected(counts)


@pytest.fixture
def device_that_holds(monkeypatch):
    """Makes a larger batch fail as a GPU does. Returns the sizes that were tried."""
    sizes, real = [], batching.compile_program

    def limit(most):
        def limited(weights, batch, program, mesh):
            sizes.append(len(batch["x"]))
            if sizes[-1] > most:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
            return real(program, mesh)(weights, batch)

        monkeypatch.setattr(batching, "compile_program", lambda *how: lambda *inputs: limited(*inputs, *how))
        return sizes

    return limit


def test_a_batch_that_does_not_fit_is_halved_in_multiples_of_8_and_nothing_is_lost(device_that_holds):
    sizes, batcher = device_that_holds(4 * 30), Batcher(make_mesh(4), 4 * 248)
    assert run(batcher, [3] * 500) == expected([3] * 500)
    assert (sizes[:4], set(sizes[4:])) == ([4 * 248, 4 * 120, 4 * 56, 4 * 24], {4 * 24})


def test_a_single_image_that_does_not_fit_is_one_error(device_that_holds):
    sizes = device_that_holds(0)
    with pytest.raises(UserError, match="with a single image"):
        run(Batcher(make_mesh(1), 8), [1])
    assert sizes == [8, 4, 2, 1]


def test_other_errors_are_not_retried():
    with pytest.raises(KeyError):
        Batcher(make_mesh(1), 8).run(scaled, np.int32(2), [{"y": np.int32(0)}])


@pytest.mark.parametrize(("bytes_each", "most_waiting"), [(0, 3 * 64), (HELD_BYTES // 2, 3 * 3)])
def test_only_a_few_batches_wait_and_large_items_make_small_ones(bytes_each, most_waiting):
    read = []
    items = (read.append(item) or item for item in items_with([1] * 400))
    results = Batcher(make_mesh(4), 64).map(scaled, np.int32(2), items, held_bytes=lambda _: bytes_each)
    assert max(len(read) - done for done, _ in enumerate(results)) <= most_waiting

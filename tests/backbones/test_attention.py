import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdisco_jax.backbones import attention
from pdisco_jax.backbones.attention import KERNELS, pallas_attention, xla_attention
from pdisco_jax.backbones.compute import choose_compute, find_fault
from pdisco_jax.runtime.errors import UserError
from tests.helpers import interpreted_tpu_kernel, tiny_model


def test_xla_attention_is_jaxs_own():
    assert find_fault(jax.nn.dot_product_attention, "float32", tokens=37, heads=2) is None


def test_bfloat16_rounding_is_no_fault():
    assert find_fault(xla_attention, "bfloat16", tokens=261, heads=1) is None


@pytest.mark.parametrize("tokens", [261, 600])  # one padded tile, and two
def test_the_interpreted_tpu_kernel_passes_the_check(tokens):
    with interpreted_tpu_kernel():
        assert find_fault(pallas_attention, "bfloat16", tokens, heads=1) is None


def attends_to_padding(*inputs):
    return xla_attention(*(jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in inputs))[:, :-1]


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (attends_to_padding, "its output differs"),
        (lambda q, k, v: xla_attention(q, jax.lax.stop_gradient(k), v), "its key gradient differs"),
        (lambda q, k, v: xla_attention(q, k, v) * np.nan, "its output differs"),
    ],
)
def test_the_check_finds_a_wrong_kernel(kernel, fault):
    assert fault in find_fault(kernel, "bfloat16", tokens=261, heads=1)


def test_a_faulty_kernel_gives_way_to_xla_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setitem(KERNELS, "cudnn", attends_to_padding)
    compute = choose_compute(tiny_model(56).network.spec)
    assert (compute.precision, compute.attention) == ("bfloat16", "xla")
    with pytest.raises(UserError, match="cudnn attention does not work here"):
        choose_compute(tiny_model(56).network.spec, attention="cudnn")


def test_cudnns_padding_of_an_odd_length_is_masked(monkeypatch):
    original = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *inputs, implementation, **masks: original(*inputs, **masks)
    )
    assert find_fault(attention.cudnn_attention, "float32", tokens=261, heads=1) is None

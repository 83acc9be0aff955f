import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdisco_jax.methods.base import classification
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.head import PartHead


@jax.jit
@jax.value_and_grad
def every_loss(logits):
    maps = jax.nn.softmax(logits)
    pooled = jnp.einsum("bhwk,hwd->bkd", maps, jnp.arange(50.0).reshape(5, 5, 2))
    single = (losses.background, losses.entropy, losses.total_variation, losses.concentration)
    paired = losses.equivariance(maps, maps[::-1]) + losses.presence(losses.peaks(maps), 2)
    return sum(loss(maps) for loss in single) + paired + losses.orthogonality(pooled)


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 30, 100, 1e4]), st.sets(st.integers(0, 3), max_size=3))
def test_losses_and_gradients_stay_finite_on_saturated_maps_and_empty_parts(seed, sharpness, empty):
    logits = sharpness * np.random.default_rng(seed).normal(size=(2, 5, 5, 4))
    logits[..., list(empty)] = -1e6
    loss, grads = every_loss(logits)
    assert np.isfinite(loss)
    assert np.isfinite(grads).all()


def test_label_smoothing_spreads_its_share_over_all_classes():
    probabilities = np.array([[0.7, 0.2, 0.1]])
    expected = -np.log(probabilities) @ [0.8, 0.1, 0.1]
    assert classification(np.log(probabilities), np.array([0]), 0.3) == pytest.approx(expected[0])


def maps_of(noise=None, **settings):
    head, tokens = PartHead(3, 2, **settings), np.random.default_rng(0).normal(size=(1, 4, 4, 8))
    params = head.init(jax.random.key(0), tokens)
    return lambda scale=1.0: head.apply(params, scale * tokens, noise)


def test_temperature_divides_the_logits():
    squared = maps_of()().maps ** 2
    np.testing.assert_allclose(
        maps_of(temperature=0.5)().maps, squared / squared.sum(-1, keepdims=True), 1e-5
    )


def test_hard_maps_are_one_hot_with_the_soft_maps_gradient():
    soft, hard = maps_of(), maps_of(hard_maps=True)
    np.testing.assert_array_equal(hard().maps, np.eye(4)[soft().maps.argmax(-1)])
    slopes = [jax.grad(lambda scale, head=head: head(scale).maps[..., 0].sum())(1.0) for head in (soft, hard)]
    assert slopes[0] == pytest.approx(slopes[1]) != 0


def test_without_gumbel_the_noise_is_unused():
    noise = np.random.default_rng(1).gumbel(size=(1, 4, 4, 4))
    np.testing.assert_array_equal(maps_of(noise, gumbel=False)().maps, maps_of()().maps)
    assert not np.allclose(maps_of(noise)().maps, maps_of()().maps)


def test_enlargement_interpolates_the_logits_and_leaves_the_label_alone():
    plain, enlarged = maps_of()(), maps_of(enlargement=3)()
    expected = jax.nn.softmax(jax.image.resize(jnp.log(plain.maps), (1, 12, 12, 4), "linear"))
    np.testing.assert_allclose(enlarged.maps, expected, atol=1e-6)
    np.testing.assert_array_equal(enlarged.logits, plain.logits)

"""Stochastic rounding of a 16-bit average. Bounds are five standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils

import ema_jax
from ema_jax import ema_update
from ema_jax._rounding import dither_for

pytestmark = pytest.mark.device
N = 200_000


def rounded_up(share, step=0, dtype=jnp.bfloat16, low=1.0, shape=(N,)):
    """For two leaves, which elements went up from `low`, aimed `share` of the way to the next."""
    low = jnp.full(shape, low, dtype)
    high = np.nextafter(np.asarray(low), np.asarray(low * 0 + 1e4))
    target = np.float32(low) + share * (np.float32(high) - np.float32(low))
    new = np.array(ema_update([target] * 2, [low] * 2, step, 0.0))
    assert ((new == low) | (new == high)).all()
    return new == high


@pytest.mark.parametrize("share", [0, 1 / 1024, 0.25, 0.875])
@pytest.mark.parametrize(
    ("dtype", "low"), [(jnp.bfloat16, 1), (jnp.bfloat16, -3), (jnp.float16, 1), (jnp.float16, 1e-6)]
)
def test_unbiased(share, dtype, low):
    margin = 5 * np.sqrt(share * (1 - share) / (2 * N))
    assert abs(rounded_up(share, 7, dtype, low).mean() - share) <= margin


def test_independent_across_elements_leaves_and_steps():
    now, other_leaf = rounded_up(0.5, shape=(N // 512, 512))
    others = [other_leaf, *(rounded_up(0.5, step, shape=now.shape)[0] for step in (1, 2, 4096))]
    others += [np.roll(now, shift) for shift in (1, 2, 3, 16, 512, 1024, 4096)]
    for other in others:
        assert abs(np.corrcoef(now.ravel(), other.ravel())[0, 1]) < 5 / np.sqrt(N)


def test_it_never_freezes():
    def step(ema, t):
        return ema_update(jnp.full(4096, 2.0), ema, t, 0.999, dynamic=False), None

    ema = np.float32(jax.lax.scan(step, jnp.ones(4096, jnp.bfloat16), jnp.arange(1000))[0])
    assert ema.mean() == pytest.approx(2 - 0.999**1000, abs=5 * float(ema.std()) / 64)
    assert ema.std() < 0.06


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_any_nan_stays_nan(dtype):
    nans = np.resize(np.uint32([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]), 64)
    assert jnp.isnan(ema_update(nans.view(np.float32), jnp.ones(64, dtype), 0, 0.0)).all()


def test_replicas_agree():
    params, ema = jax.random.normal(jax.random.key(0), (1000,)), jnp.ones(1000, jnp.bfloat16)
    replicas = jax.pmap(lambda p, e: ema_update(p, e, 500))(*jax_utils.replicate((params, ema)))
    np.testing.assert_array_equal(replicas, np.array([ema_update(params, ema, 500)] * 4))


def test_the_noise_is_that_of_release_0_1():
    """So that a run which resumes under a later release goes on bit for bit."""
    old, target = [jnp.ones((2, 3, 8), jnp.bfloat16)] * 2, [jnp.full((2, 3, 8), 1 + 2**-7)] * 2
    went_up = (np.array(ema_update(target, old, step, 0.5, dynamic=False)) > 1 for step in (2, 7))
    assert [np.packbits(each).tobytes().hex() for each in went_up] == [
        "9f5ddefb4818127964e5ae08",
        "c9566b8a3068bc34d19b5188",
    ]


@pytest.mark.parametrize(("rate", "steps"), [(5e-5, 20_000), (1e-5, 100_000), (1e-6, 400_000)])
def test_a_float32_average_follows_a_tiny_rate(rate, steps):
    first = np.float32([1, 1, -1.999, 0.02, 3e4, 2, 1, 0])
    weights = np.float32([1.005, 0.9999, -2.001, 0.0201, 3.3e4, 2, 1.5, 0])
    tx = ema_jax.ema(1 - rate, dynamic=False)

    def step(_, state):
        return tx.update(weights - first, state, first)[1]

    average = jax.lax.fori_loop(0, steps, step, tx.init(first)).ema_params
    expected = weights + (first - np.float64(weights)) * (1 - rate) ** steps
    np.testing.assert_allclose(average, expected, rtol=1e-5)
    assert average[5] == 2  # A constant at a power of two, below which the spacing is halved.


def test_a_decay_of_up_to_0_9999_has_no_dither():
    steps = jnp.arange(100)
    assert not dither_for(ema_jax.schedules.constant(0.9999).rate(steps), steps).any()
    assert dither_for(ema_jax.schedules.constant(0.99995).rate(steps), steps).all()

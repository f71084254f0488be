"""What an accelerator's compiler could get wrong. These run on JAX's default device."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ema_jax import ema, ema_params, switch_ema
from tests.reference import collectives, cpu_mesh, float64_average, needs, stepper

pytestmark = pytest.mark.device
OPTIONS = {
    "default": {},
    "every": dict(every=2),
    "compensated": dict(compensated=True),
    "guarded": dict(compensated=True, every=2, skip_nonfinite=True),
    "offload": dict(offload=True),
    "offload-every": dict(offload=True, every=2, compensated=True),
}


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def shrink(tx, params, steps=4):
    """Each step halves the weights, which is exact."""
    step = stepper(optax.chain(optax.sgd(0.5), tx))
    carry = params, optax.chain(optax.sgd(0.5), tx).init(params)
    return jax.lax.scan(lambda c, _: (step(*c, c[0]), None), carry, length=steps)[0]


def factor(options):
    decays = [1, 0.81, 1, 0.81] if "every" in options else [0.9] * 4
    return float64_average(1, 0.5 ** np.arange(1, 5), decays)[-1]


def averaged(options, params):
    return ema_params(shrink(ema(0.9, dynamic=False, **options), params)[1], params)


@pytest.mark.parametrize("name", OPTIONS)
def test_large_leaves_match_float64(name):
    params = weights((1040, 1024), (1101, 1001), (7,), (300, 300))
    for got, first in zip(averaged(OPTIONS[name], params), params, strict=True):
        np.testing.assert_allclose(got, np.float64(first) * factor(OPTIONS[name]), rtol=5e-7)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", OPTIONS)
def test_grad_and_vmap_lower_for_every_platform(name, platform):
    options = OPTIONS[name]
    derive = jax.jacfwd if "offload" in options else jax.grad  # JAX has no host cotangents.

    def mean(decay, scale):
        tx, params = ema(decay, dynamic=False, **options), jnp.full((1101, 1001), scale)
        state = tx.init(params)
        for share in (0.5, 0.25):
            state = tx.update((share - 1) * params, state, params)[1]
        return jax.device_put(ema_params(state), jax.memory.Space.Device).mean()

    slopes, scales = jax.jit(jax.vmap(lambda s: derive(mean)(0.5, s))), jnp.array([1.0, 2.0])
    assert slopes.trace(scales).lower(lowering_platforms=(platform,)).as_text()
    if platform == "cpu":
        # The average is d^2 + (1 - d^2) / 4 with a stride, else d^2 + d (1 - d) / 2 + (1 - d) / 4.
        # At d = 1 / 2 both have a slope of 3 / 4.
        np.testing.assert_allclose(slopes(scales), 0.75 * scales, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [dict(dtype=jnp.bfloat16), dict(compensated=True)], ids=str)
def test_slices_give_the_bits_of_a_whole_leaf(options):
    params = weights((1040, 1024), (1101, 1001), (3, 512, 1024), (2**20 + 5,))
    chex.assert_trees_all_equal(
        averaged(options | dict(offload=True), params), averaged(options, params)
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_slices_of_a_sharded_leaf_need_no_collective(kind):
    needs("jax", "0.10")
    mesh, params = cpu_mesh(kind=kind), weights((4160, 1024), (4160, 1024), (4100, 1028))
    expected = averaged(dict(dtype=jnp.bfloat16), jax.device_put(params, jax.devices("cpu")[0]))
    specs = P("data"), P(None, "data"), P("data")
    params = jax.device_put(params, [NamedSharding(mesh, spec) for spec in specs])
    tx = optax.chain(optax.sgd(0.5), ema(0.9, dynamic=False, dtype=jnp.bfloat16, offload=True))
    with jax.set_mesh(mesh):
        carry = params, tx.init(params)
        step = jax.jit(lambda p, s: stepper(tx)(p, s, p)).lower(*carry).compile()
        for _ in range(4):
            carry = step(*carry)
        got = ema_params(carry[1], params)
    assert collectives(step) == []
    chex.assert_trees_all_equal(*jax.device_get((got, expected)))


@pytest.mark.parametrize("options", [{}, dict(every=2), dict(every=2, offload=True)], ids=str)
def test_the_switch(options):
    tx, (first,) = switch_ema(4, 0.9, dynamic=False, **options), weights((300, 300))
    np.testing.assert_array_equal(shrink(tx, first, 3)[0], first / 8)
    np.testing.assert_allclose(shrink(tx, first)[0], first * factor(options), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "complex64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, "largest"])
def test_skip_nonfinite_sees_one_element_and_no_overflow_of_its_own(dtype, value):
    params = jnp.full(100_000, jnp.finfo(dtype).max, dtype)
    tx, broken = ema(skip_nonfinite=True), value != "largest"
    live = params.at[77_777].set(value) if broken else params
    assert tx.update(None, tx.init(params), live)[1].ema_skipped == broken

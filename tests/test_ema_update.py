import logging
import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import freeze

from ema_jax import ema_init, ema_update, schedules, select
from tests.reference import float64_average, needs, warm_decays

NOISE = np.random.default_rng(0).normal(size=(30, 1000)).astype(np.float32)


def hold(weights, average, steps, decay):
    def body(step, average):
        return ema_update(weights, average, step, decay, dynamic=False)

    return jax.lax.fori_loop(0, steps, body, average)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, with_pmap=True)
    def test_matches_float64(self):
        update = self.variant(lambda p, e, t: ema_update(p, e, t, 0.7))
        average = ema_init(NOISE[0])
        for step, weights in enumerate(NOISE[1:]):
            average = update(weights, average, step)
        expected = float64_average(NOISE[0], NOISE[1:], warm_decays(0.7, 29))[-1]
        np.testing.assert_allclose(average, expected, atol=1e-6)


def mixed_tree(value):
    floats = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
    return {
        "floats": [jnp.full(3, value, dtype) for dtype in floats],
        "complex": jnp.full(2, value * (1 + 1j)),
        "boxed": nn.Partitioned(jnp.full(2, value, jnp.float32), ("x",)),
        "copied": (jnp.int32(value), jnp.array(value > 1), jax.random.key(value)),
        "none": None,
        "empty": jnp.zeros((0, 2)),
    }


def test_any_pytree_under_strict_promotion():
    first, second = mixed_tree(1), mixed_tree(2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        average = ema_update(second, ema_init(first), 0, 0.75, dynamic=False)
        narrow = ema_update(second, first, 0, 0.5, dynamic=False)
    assert jax.tree.structure(average) == jax.tree.structure(first)
    for leaf in (*average["floats"], average["boxed"].value):
        assert leaf.dtype == jnp.float32
        np.testing.assert_array_equal(leaf, 1.25)
    np.testing.assert_array_equal(average["complex"], 1.25 + 1.25j)
    assert all(a == b for a, b in zip(average["copied"], second["copied"], strict=True))
    for new, old in zip(narrow["floats"], first["floats"], strict=True):
        assert new.dtype == old.dtype
        np.testing.assert_array_equal(new.astype(float), 1.5)
    assert ema_update({}, ema_init({}), 0) == {}


def test_bfloat16_weights_get_a_float32_average():
    weights = jnp.full(4, 2, jnp.bfloat16)
    average = hold(weights, ema_init(weights / 2), 1000, 0.999)
    np.testing.assert_allclose(average, 2 - 0.999**1000, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "bfloat16", "float16"])
def test_constant_weights_never_drift(dtype):
    weights = jnp.append(NOISE[0], jnp.array([-jnp.inf, jnp.inf, 0.0, 3e38])).astype(dtype)
    np.testing.assert_array_equal(hold(weights, weights, 20_000, 0.99999), weights)


def test_rate_one_copies_and_rate_zero_holds_exactly():
    broken = jnp.resize(jnp.array([jnp.nan, jnp.inf, 1e30]), 1000)
    for old in (NOISE[1], broken):
        np.testing.assert_array_equal(ema_update(NOISE[0], old, 0, 0.0), NOISE[0])
    np.testing.assert_array_equal(ema_update(broken, NOISE[0], 0, 1.0, dynamic=False), NOISE[0])


def test_a_decay_near_one_keeps_its_digits():
    average = ema_update(jnp.ones(1), jnp.zeros(1), 0, 0.999999, dynamic=False)
    np.testing.assert_allclose(average, 1e-6, rtol=1e-6)


def test_start_step_and_every_over_uniform_are_swa():
    average = ema_init(NOISE[0])
    for step, weights in enumerate(NOISE):
        average = ema_update(weights, average, step, schedules.uniform(), start_step=10, every=5)
    np.testing.assert_allclose(average, NOISE[14::5].mean(0), atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda d: d, schedules.constant, lambda d: lambda t: d])
def test_vmap_over_decays(wrap):
    def update(decay):
        return ema_update(jnp.ones(()), jnp.zeros(()), 5, wrap(decay), dynamic=False, every=2)

    np.testing.assert_allclose(jax.vmap(update)(jnp.array([0, 0.5, 1])), [1, 0.75, 0])


def test_eager_calls_compile_once_and_donate_nothing(caplog):
    params = {name: jnp.ones(17) for name in "abc"} | {"n": jnp.int32(1)}
    first = ema_init(params)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for step in range(3):
            average = ema_update(params, first, step, 0.9 + step / 100)
    assert sum("Compiling" in record.message for record in caplog.records) == 1
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, first, average))]
    assert len(set(buffers)) == len(buffers)


@pytest.mark.parametrize("options", [{}, {"every": 8}])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_update_is_in_place_and_stays_on_the_device(options, dtype):
    params = [jnp.ones((256, 256)) for _ in range(3)]
    average, step = ema_init(params, dtype=dtype), jnp.int32(7)
    update = jax.jit(lambda p, e, t: ema_update(p, e, t, **options), donate_argnums=1)
    compiled = update.lower(params, average, step).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096
    assert "callback" not in compiled.as_text()
    assert (" conditional(" in compiled.as_text()) == bool(options)
    with jax.transfer_guard("disallow"):
        compiled(params, average, step)


def test_no_gradient_flows_into_the_weights():
    assert jax.grad(lambda w: ema_update(w, jnp.zeros(()), 0))(1.0) == 0


def test_container_types_need_not_match():
    average = ema_update(freeze({"w": jnp.ones(1)}), {"w": jnp.zeros(1)}, 0)
    chex.assert_trees_all_close(average, {"w": jnp.array([0.9])})


TREE = {"enc": {"kernel": jnp.ones(2), "bias": jnp.ones(2)}, "head": [jnp.ones(2)]}


@pytest.mark.parametrize(
    "mask",
    [
        select("enc/*"),
        select("enc"),
        select(exclude="head/0"),
        {"enc": True, "head": False},
        lambda tree: {"enc": {"kernel": True, "bias": True}, "head": [False]},
    ],
)
def test_masks(mask, caplog):
    with caplog.at_level(logging.DEBUG, "ema_jax"):
        average = ema_init(TREE, mask=mask)
    assert caplog.messages == [f"Averaging 'enc/{n}' as float32" for n in ("bias", "kernel")]
    average = ema_update(jax.tree.map(jnp.zeros_like, TREE), average, 0)
    assert average["head"] == [optax.MaskedNode()]
    np.testing.assert_allclose(average["enc"]["bias"], 0.1, atol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ema_update(TREE, TREE, 0, 1.5), r"`decay` must be in \[0, 1\]"),
        (lambda: ema_update(TREE, TREE, 0, math.nan), r"`decay` must be in \[0, 1\]"),
        (lambda: ema_update(TREE, TREE, 0, every=0), "`every` must be at least 1"),
        (lambda: ema_update(TREE, TREE, 0.999), "`step` must be an integer"),
        (lambda: ema_update(TREE, TREE, jnp.zeros(2, int)), "inside pmap"),
        (lambda: ema_update(TREE, None, 0), "ema_init"),
        (lambda: ema_update({"enc": TREE["enc"]}, TREE, 0), "average has the leaf 'head/0'"),
        (lambda: ema_update(TREE, {"enc": TREE["enc"]}, 0), "weights have the leaf 'head/0'"),
        (lambda: ema_update({**TREE, "head": [jnp.ones((4, 2))]}, TREE, 0), "'head/0' has shape"),
        (lambda: ema_update(TREE, {**TREE, "head": [jnp.ones(2, int)]}, 0), "'head/0' is float32"),
        (lambda: ema_init(TREE, dtype=jnp.float64), "x64"),
        (lambda: ema_init(TREE, dtype=jnp.int8), "must be bfloat16"),
        (lambda: ema_init({"f": jax.nn.relu}), "'f' is a"),
        (lambda: ema_init(TREE, mask=select("dec/*")), "'dec/.' matches no leaf"),
        (lambda: ema_init(TREE, mask=select(exclude="typo")), "'typo' matches no leaf"),
        (lambda: ema_init(TREE, mask="enc/*"), "select"),
        (lambda: ema_init(TREE, mask={"enc": True}), "'head/0'"),
        (lambda: ema_init(TREE, mask={"enc": True, "head": True, "x": True}), "'x'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_weights_in_refs(wrap):
    needs("jax", "0.10")
    params = {"w": jax.new_ref(jnp.ones(2, jnp.bfloat16))}
    average = ema_init(params)
    params["w"][...] += 2
    average = wrap(lambda p, a: ema_update(p, a, 0, 0.5, dynamic=False))(params, average)
    np.testing.assert_array_equal(average["w"], [2, 2])

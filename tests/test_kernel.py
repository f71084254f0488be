"""Seeded random trees, dtypes, schedules and options, against float64."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import ema_jax
from ema_jax import schedules
from tests.reference import float64_average

STEPS = 24
DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "complex64", "int32", "bool"]
OPTIONS = [{}, {"compensated": True}, {"skip_nonfinite": True}, {"offload": True}]
OPTIONS += [{"dtype": jnp.bfloat16}, {"dtype": jnp.float16, "offload": True}]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_schedule(rng):
    """A schedule, and its decay written out anew."""
    d, n = rng.uniform(0.3, 0.999), int(rng.integers(2, 20))
    schedule, decay = pick(
        rng,
        [
            (schedules.constant(d), lambda t: d),
            (schedules.dynamic(d, n), lambda t: min(d, (1 + t) / (n + t))),
            (schedules.debiased(d), lambda t: 1 - (1 - d) / (1 - d ** (t + 1))),
            (schedules.uniform(), lambda t: t / (t + 1)),
            (schedules.power(18**-0.5), lambda t: (t / (t + 1)) ** 2),
            (schedules.inverse_power(d, n), lambda t: min(d, 1 - (1 + t / n) ** (-2 / 3))),
            (schedules.half_life(8 * n, 8), lambda t: 0.5 ** (1 / n)),
            (
                schedules.cosine(d, n),
                lambda t: 1 - (1 - d) * np.cos(min(t / n, 1) * np.pi / 2) ** 2,
            ),
        ],
    )
    start, k = pick(rng, [0, 0, 3, 7]), pick(rng, [1, 1, 2, 5])

    def wrapped(t):
        if t < start:
            return 0
        t -= start
        return 1 if (t + 1) % k else np.prod([decay(t - back) for back in range(k)])

    return schedules.start_at(start, schedules.every(k, schedule)), wrapped


def random_history(rng, depth=0):
    """A tree whose leaves have a leading axis of steps."""
    if depth == 2 or (depth and rng.random() < 0.5):
        shape = STEPS + 1, *pick(rng, [(), (0,), (5,), (2, 3)])
        return (rng.normal(size=shape) * 4).astype(pick(rng, DTYPES))
    parts = [random_history(rng, depth + 1) for _ in range(rng.integers(1, 4))] + [None]
    return pick(rng, [parts, tuple(parts), {f"k{n}": part for n, part in enumerate(parts)}])


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_a_random_run(seed):
    rng, options = np.random.default_rng(seed), OPTIONS[seed % len(OPTIONS)]
    (schedule, decay), history = random_schedule(rng), random_history(rng)
    tx, decays = ema_jax.ema(schedule, **options), [decay(t) for t in range(STEPS)]
    step = jax.jit(lambda state, w: tx.update(jax.tree.map(lambda _: None, w), state, w)[1])

    def run(state, steps):
        for t in steps:
            state = step(state, jax.tree.map(lambda x, t=t: x[t + 1], history))
        return state

    start = jax.tree.map(lambda x: x[0], history)
    first = ema_jax.set_ema(tx.init(start), start, step=0)  # No update is ever given these.
    halfway = run(first, range(11))
    last = run(halfway, range(11, STEPS))
    restored = serialization.from_bytes(first, serialization.to_bytes(jax.device_get(halfway)))
    chex.assert_trees_all_equal(*jax.device_get((run(restored, range(11, STEPS)), last)))

    for seen, average in zip(*map(jax.tree.leaves, (history, last.ema_params)), strict=True):
        if not jnp.issubdtype(seen.dtype, jnp.inexact):
            latest = max(t + 1 for t in range(-1, STEPS) if t < 0 or decays[t] < 1 - 1e-12)
            np.testing.assert_array_equal(average, seen[latest])
            continue
        spacing = float(jnp.finfo(average.dtype).eps) * 16  # At the largest weights.
        seen, average = (np.real(np.asarray(x)).astype(np.float64) for x in (seen, average))
        expected = float64_average(seen[0], seen[1:], decays)[-1]
        np.testing.assert_allclose(average, expected, atol=4 * spacing, rtol=0)
        margin = spacing if "dtype" in options else 0
        assert ((seen.min(0) - margin <= average) & (average <= seen.max(0) + margin)).all()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_a_random_schedule(seed):
    rng = np.random.default_rng(seed)
    (schedule, _), k = random_schedule(rng), int(rng.integers(2, 9))
    copy = schedules.from_config(json.loads(json.dumps(schedules.to_config(schedule))))
    assert copy == schedule
    # A stride keeps the horizon: each block of k steps counts as much as before.
    plain, strided = (
        schedules.step_weights(s, 20 * k) for s in (schedule, schedules.every(k, copy))
    )
    np.testing.assert_allclose(strided.cumsum()[::k], plain.cumsum()[::k], atol=1e-12)

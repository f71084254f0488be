import functools
import json
import math
import operator
import pickle
from decimal import Decimal, getcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ema_jax
from ema_jax import presets
from ema_jax import schedules as s

getcontext().prec = 60
D = Decimal
STEPS = sorted({*range(40), *np.geomspace(40, 2**31 - 1, 150).astype(int).tolist(), 2**31 - 1})


def gamma(sigma):
    return D(np.roots([1, 7, 16 - sigma**-2, 12 - sigma**-2]).real.max())


def warm(t):
    return min(D(0.999999), (1 + t) / (10 + t))


def half_cosine(start, steps, end):
    # 1 + cos(x) = 2 sin^2((pi - x) / 2) keeps float64 exact enough near the end.
    return lambda t: (
        D(end) - D((end - start) * math.sin(math.pi / 2 * int(max(steps - t, 0)) / steps) ** 2)
    )


# Each schedule beside its decay as defined, in 60-digit arithmetic.
CASES = [
    (s.constant(0.999999), lambda t: D(0.999999)),
    (s.dynamic(0.999999), warm),
    (s.dynamic(1.0, warmup=100), lambda t: (1 + t) / (100 + t)),
    (s.debiased(0.999999), lambda t: 1 - (1 - D(0.999999)) / (1 - D(0.999999) ** (t + 1))),
    (s.debiased(0.0), lambda t: 0),
    (s.debiased(1.0), lambda t: t / (t + 1)),
    (s.uniform(), lambda t: t / (t + 1)),
    (s.power(0.05), lambda t: (t / (t + 1)) ** (gamma(0.05) + 1)),
    (s.power(0.3), lambda t: (t / (t + 1)) ** (gamma(0.3) + 1)),
    (s.inverse_power(1.0), lambda t: 1 - (1 + t) ** D(-2 / 3)),
    (
        s.inverse_power(0.9999, 2.0, 0.75, 0.5),
        lambda t: max(D(0.5), min(D(0.9999), 1 - (1 + t / 2) ** D(-0.75))),
    ),
    (s.half_life(5e8, 64), lambda t: 2 ** D(-64 / 5e8)),
    (s.half_life(5e8, 64, 0.05), lambda t: 2 ** (-64 / min(D(5e8), D(0.05) * t * 64)) if t else 0),
    (s.cosine(0.996, 2**31 - 1), half_cosine(0.996, 2**31 - 1, 1.0)),
    (s.cosine(0.999, 30, 0.5), half_cosine(0.999, 30, 0.5)),
    (s.start_at(7, s.uniform()), lambda t: 0 if t < 7 else (t - 7) / (t - 6)),
    (
        s.every(4, s.dynamic(0.999999)),
        lambda t: 1 if (t + 1) % 4 else math.prod(warm(t - i) for i in range(4)),
    ),
    (s.every(2048, s.constant(0.999999)), lambda t: 1 if (t + 1) % 2048 else D(0.999999) ** 2048),
]
IDS = [repr(schedule) for schedule, _ in CASES]


@pytest.mark.parametrize(("schedule", "decay"), CASES, ids=IDS)
def test_rate_keeps_five_digits_up_to_the_last_step(schedule, decay):
    expected = np.array([float(1 - decay(D(t))) for t in STEPS])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        rates, decays = jax.jit(lambda t: (schedule.rate(t), schedule(t)))(jnp.array(STEPS))
    np.testing.assert_allclose(rates, expected, rtol=1e-5)
    np.testing.assert_allclose(decays, 1 - expected, atol=1e-6)
    np.testing.assert_array_equal(np.asarray(rates)[expected == 1], 1)


@pytest.mark.parametrize(("schedule", "decay"), CASES, ids=IDS)
def test_step_weights_and_horizon_follow_the_definition(schedule, decay):
    weights = np.ones(1)
    for t in range(50):
        d = float(decay(D(t)))
        weights = np.append(weights * d, 1 - d)
    np.testing.assert_allclose(s.step_weights(schedule, 50), weights, atol=1e-12)
    horizon = s.horizon(schedule, 50)
    assert horizon.initial_share == pytest.approx(weights[0])
    assert horizon.mean_lag == pytest.approx(weights @ np.arange(50, -1, -1), abs=1e-9)


def test_horizon_in_closed_form():
    assert s.horizon(s.constant(0.999), 100_000)[:2] == (693, pytest.approx(999))
    assert s.horizon(s.uniform(), 100_000) == (50_000, pytest.approx(49_999.5), 0)
    ruined = s.horizon(s.constant(0.99999), 25_000)
    assert (ruined.half_life, ruined.initial_share) == (math.inf, pytest.approx(0.99999**25_000))


@pytest.mark.parametrize("schedule", [schedule for schedule, _ in CASES], ids=IDS)
def test_a_schedule_is_a_value(schedule):
    copy = s.from_config(json.loads(json.dumps(s.to_config(schedule))))
    assert copy == schedule == eval(repr(schedule), vars(s).copy())
    assert hash(copy) == hash(schedule)
    assert schedule != s.constant(0.5)
    with pytest.raises(AttributeError):
        schedule.anything = 1


def test_wrappers_take_optax_schedules():
    schedule = s.start_at(1, s.every(2, optax.linear_schedule(0.5, 0.9, 4)))
    np.testing.assert_allclose(schedule(jnp.arange(5)), [0, 1, 0.3, 1, 0.56], atol=1e-6)
    with pytest.raises(ValueError, match="no config"):
        s.to_config(schedule)


def test_a_long_stride_is_not_unrolled():
    sizes = [len(jax.make_jaxpr(s.every(k, s.dynamic()).rate)(0).eqns) for k in (2, 300)]
    assert sizes[0] == sizes[1]


def test_a_traced_decay_is_clipped():
    rates = jax.vmap(lambda d: s.constant(d).rate(1000))(jnp.array([0.5, 1.5, -0.1]))
    np.testing.assert_array_equal(rates, [0.5, 0, 1])


@pytest.mark.parametrize(("ramp", "share"), [(lambda t: 0.5 + t / 4, 0.375), (lambda t: 2.0, 1)])
def test_a_decay_function_that_passes_1_stays_there(ramp, share):
    average = 1.0
    for step in range(5):
        average = ema_jax.ema_update(0.0, average, step, ramp)
    assert average == share == s.horizon(ramp, 5).initial_share


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.constant(1.01), r"\[0, 1\]"),
        (lambda: s.constant("0.9"), "must be a number"),
        (lambda: s.constant(jnp.ones(2)), "vmap"),
        (lambda: s.dynamic(math.nan), r"\[0, 1\]"),
        (lambda: s.dynamic(0.9, 0.5), "warmup"),
        (lambda: s.power(0.3003), "0.3003"),
        (lambda: s.power(0), "above 0"),
        (lambda: s.inverse_power(0.5, min_decay=0.6), "min_decay"),
        (lambda: s.cosine(0.9, 0), "steps"),
        (lambda: s.every(0, s.uniform()), "at least 1"),
        (lambda: s.every(2, 0.9), "schedules.constant"),
        (lambda: s.start_at(1.5, s.uniform()), "must be an int"),
        (lambda: s.uniform().rate(-1), "from 0"),
        (lambda: s.uniform().rate(0.5), "integer"),
        (lambda: s.from_config({"name": "eval"}), "not a schedule"),
        (lambda: s.from_config({"name": "power", "std": 0.1}), "wrong arguments"),
        (lambda: s.horizon(0.9, 10**9), "limit"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_schedules_pickle():
    wrapped = s.every(2, functools.partial(operator.mul, 0.1))
    for schedule in [
        *(schedule for schedule, _ in CASES),
        presets.ema_pytorch().schedule,
        presets.timm(min_decay=0.5).schedule,
        wrapped,
    ]:
        copy = pickle.loads(pickle.dumps(schedule))
        assert copy == schedule or schedule is wrapped
        np.testing.assert_array_equal(copy.rate(np.arange(9)), schedule.rate(np.arange(9)))

import tracemalloc

import numpy as np
import pytest

from ema_jax import schedules
from ema_jax.posthoc import fit
from ema_jax.schedules import constant, every, half_life, power, start_at, uniform


def pairs(steps, count, tracked=(0.05, 0.1)):
    return [(power(s), steps * i // count) for i in range(1, count + 1) for s in tracked]


def profile(schedule, done, steps):
    return np.pad(schedules.step_weights(schedule, done), (0, steps - done))


@pytest.mark.parametrize(
    ("snapshots", "target", "step"),
    [
        (pairs(600, 6), power(0.15), 600),
        (pairs(100_000, 3), power(0.07), 100_000),  # Gaps longer than a chunk.
        (pairs(600, 6), start_at(300, uniform()), 500),
        ([(constant(0), n) for n in range(0, 601, 20)], constant(0.998), 600),
        ([(every(7, half_life(50)), n) for n in range(40, 601, 40)], uniform(), 600),
    ],
)
def test_it_solves_the_dense_problem(snapshots, target, step):
    steps = max(done for _, done in snapshots)
    sums = np.array([profile(*each, steps).cumsum()[:-1] for each in snapshots]).T
    wanted = profile(target, step, steps).cumsum()[:-1]
    free = np.linalg.lstsq(sums[:, 1:] - sums[:, :1], wanted - sums[:, 0])[0]
    expected = np.append(1 - free.sum(), free)
    coefficients, error = fit(snapshots, target, step)
    np.testing.assert_allclose(coefficients, expected, atol=1e-4)
    residual = np.linalg.norm(sums @ expected - wanted) / np.linalg.norm(wanted)
    assert error == pytest.approx(residual, rel=1e-4)


def test_the_error_is_that_of_a_random_walk():
    walk = np.random.default_rng(0).normal(size=(401, 5000)).cumsum(0)
    snapshots, target = pairs(400, 4), start_at(250, uniform())
    coefficients, error = fit(snapshots, target, 400)
    rebuilt = coefficients @ [profile(*each, 400) @ walk for each in snapshots]
    true = walk[251:].mean(0)
    assert np.linalg.norm(rebuilt - true) / np.linalg.norm(true - walk[-1]) == pytest.approx(
        error, rel=0.05
    )


def test_a_tracked_average_comes_back_as_itself():
    coefficients, error = fit(pairs(1000, 5), power(0.1), 800)
    assert (coefficients.tolist(), error) == ([0] * 7 + [1, 0, 0], 0)


def test_duplicates_and_near_duplicates_are_stable():
    plain = fit(pairs(1000, 8), power(0.15), 1000)
    crowded = fit(pairs(1000, 8, (0.05, 0.1, 0.1, 0.1 + 1e-12)), power(0.15), 1000)
    assert crowded.error == pytest.approx(plain.error, rel=1e-3)
    assert abs(crowded.coefficients).sum() == pytest.approx(abs(plain.coefficients).sum(), rel=1e-3)


def test_no_snapshots_by_steps_matrix():
    tracemalloc.start()
    assert fit(pairs(1_000_000, 100), power(0.15), 1_000_000).error < 1e-4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # That matrix would take 1.6e9.


@pytest.mark.parametrize(
    ("snapshots", "target", "advice"),
    [
        (pairs(1000, 4), constant(0.9999), "90% initial weights: save a snapshot at step 0"),
        (pairs(1000, 4), constant(0.5), "track a shorter average"),
        (pairs(1000, 4), constant(0), "error of inf"),
        (pairs(1000, 1), uniform(), "more often than every 1,000 steps"),
        (pairs(500, 4), power(0.1), "a snapshot at step 1,000"),
    ],
)
def test_a_target_out_of_reach_warns_with_advice(snapshots, target, advice):
    with pytest.warns(UserWarning, match=advice):
        fit(snapshots, target, 1000)


@pytest.mark.parametrize(
    ("snapshots", "step", "message"),
    [
        ([], 10, "at least one"),
        (pairs(10**8, 1025), 10**8, "2,048 snapshots"),
        ([(half_life(n), 10**8) for n in range(1, 18)], 10**8, "16 schedules"),
        (pairs(10, 1), 10**8 + 1, "past the limit"),
        ([(uniform(), -1)], 10, "at least 0"),
    ],
)
def test_limits(snapshots, step, message):
    with pytest.raises(ValueError, match=message):
        fit(snapshots, power(0.2), step)

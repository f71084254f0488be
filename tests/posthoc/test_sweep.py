"""`sweep(directory, "auto", evaluate)`, and what its plot marks."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from matplotlib.figure import Figure

import ema_jax
from ema_jax import checkpoint
from ema_jax.posthoc import Tracker, _search, sweep
from ema_jax.posthoc._rebuild import Plan
from ema_jax.schedules import constant, power, to_config

STEPS = 320
WALK = np.random.default_rng(0).normal(size=(STEPS, 300)).astype(np.float32)
PATH = np.vstack([np.zeros(300), WALK.cumsum(0, np.float64)])
RAW = constant(0)


def power_average(width, step=STEPS):
    """In closed form: the steps up to `t` hold a share of `(t / step) ** (gamma + 1)`."""
    gamma = np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()
    shares = np.diff((np.arange(step + 1) / step) ** (gamma + 1))
    return shares @ PATH[1 : step + 1]


def width_of(schedule):
    return to_config(schedule)["sigma_rel"]


class Distance:
    """An `evaluate` whose best weights are known, and which keeps what it was given."""

    def __init__(self, wanted):
        self.wanted = wanted
        self.seen = []

    def __call__(self, params):
        self.seen.append(params["w"])
        return np.linalg.norm(params["w"] - self.wanted)


def track(folder, saves, *schedules):
    with Tracker(folder, *schedules) as tracker:
        update = jax.jit(tracker.transform.update)
        state = tracker.transform.init({"w": jnp.zeros(300)})
        for step, change in enumerate(WALK, 1):
            _, state = update({"w": change}, state, {"w": np.float32(PATH[step - 1])})
            if step in saves:
                tracker.save(state)
    return folder


def save_raw(folder, saves):
    for step in saves:
        checkpoint.save(folder / f"step_{step}.safetensors", {"w": PATH[step]})
    return folder


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    return track(tmp_path_factory.mktemp("snapshots"), range(40, STEPS + 1, 40))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return save_raw(tmp_path_factory.mktemp("checkpoints"), range(0, STEPS + 1, 5))


@pytest.mark.parametrize(("width", "step"), [(0.063, STEPS), (0.18, STEPS), (0.125, 240)])
def test_it_finds_the_best_width_in_snapshots(snapshots, width, step):
    evaluate = Distance(power_average(width, step))
    result = sweep(snapshots, "auto", evaluate, step)
    assert (result.best, result.step) == (power(width), step)
    assert len(evaluate.seen) == len(result.targets) <= 12
    assert RAW not in result.targets  # A Tracker's defaults do not store them.

    widths = [width_of(target) for target in result.targets]
    assert widths == sorted(set(widths))
    assert result.errors.max() <= 0.1
    for each, score, error in zip(widths, result.scores, result.errors, strict=True):
        true = power_average(each, step)
        tolerance = 1.3 * error * np.linalg.norm(true - PATH[step]) + 1e-3
        assert score == pytest.approx(np.linalg.norm(true - evaluate.wanted), abs=tolerance)


def test_it_finds_the_best_width_in_checkpoints_and_scores_the_raw_weights(checkpoints):
    evaluate = Distance(power_average(0.16))
    result = sweep(checkpoints, "auto", evaluate)
    assert result.best == power(0.16)
    assert len(evaluate.seen) == len(result.targets) <= 12
    assert (result.targets[0], result.errors[0]) == (RAW, 0)
    np.testing.assert_array_equal(evaluate.seen[0], PATH[-1])
    assert result.scores[0] == np.linalg.norm(PATH[-1] - evaluate.wanted)


def test_the_raw_weights_can_win(checkpoints, caplog):
    result = sweep(checkpoints, "auto", Distance(PATH[200]), step=200)
    assert (result.best, result.scores.min()) == (RAW, 0)
    assert not caplog.records


def test_a_tracker_that_stores_the_raw_weights(tmp_path):
    track(tmp_path, range(80, STEPS + 1, 80), [constant(0), power(0.1)])
    result = sweep(tmp_path, "auto", Distance(PATH[-1]))
    assert result.best == RAW
    assert result.scores[0] < 1e-3


def test_a_stored_average_brings_narrower_widths_within_reach(tmp_path):
    average = PATH[0]
    for step in range(1, STEPS + 1):
        average = 0.9 * average + 0.1 * PATH[step]
        if step % 10 == 0:
            stored = ema_jax.ParamsEmaState(np.int32(step), np.float32(0.1), {"w": average})
            state = dict(step=step, params={"w": PATH[step]}, opt_state=stored)
            (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes(state))

    evaluate = Distance(power_average(0.04))
    without = sweep(tmp_path, "auto", evaluate, item="params")
    result = sweep(tmp_path, "auto", evaluate, item="params", tracked=constant(0.9))
    assert result.best == power(0.04)
    assert width_of(without.targets[1]) > 0.06


def test_the_highest_of_a_named_metric_with_little_memory(checkpoints):
    distance = Distance(power_average(0.2))

    def evaluate(params):
        assert isinstance(params["w"], jax.Array)
        return {"first": params["w"][0], "closeness": -distance(params)}

    like = {"w": jnp.zeros(300)}
    result = sweep(
        checkpoints, "auto", evaluate, like=like, mode="max", metric="closeness", max_bytes=1
    )
    assert result.best == power(0.2)
    assert list(result.metrics) == ["closeness", "first"]
    by_first = {float(w[0]): -np.linalg.norm(w - distance.wanted) for w in distance.seen}
    assert dict(zip(result.metrics["first"], result.scores, strict=True)) == by_first


def test_a_best_width_at_the_edge_of_reach_is_logged(snapshots, caplog):
    sweep(snapshots, "auto", Distance(power_average(0.1)))
    assert not caplog.records
    result = sweep(snapshots, "auto", Distance(power_average(0.005)))
    assert result.best == result.targets[0]
    (message,) = caplog.messages
    assert f"{result.best}, is at the edge" in message
    assert "track a shorter average" in message


def test_with_nothing_in_reach_it_warns_once_and_scores_the_nearest(tmp_path):
    save_raw(tmp_path, [160, 240, 320])
    evaluate = Distance(power_average(0.2))
    with pytest.warns(UserWarning, match="No power average is within reach.*more often") as caught:
        result = sweep(tmp_path, "auto", evaluate)
    assert len(caught) == 1
    assert len(evaluate.seen) <= 12
    assert (result.errors[1:] > 0.1).all()
    assert result.scores.min() < result.scores[0] / 2


def test_nan_is_never_best(checkpoints):
    distance = Distance(power_average(0.16))

    def evaluate(params):
        return math.nan if distance(params) > 20 else distance(params)

    result = sweep(checkpoints, "auto", evaluate)
    assert np.isnan(result.scores[:2]).all()
    assert result.best == power(0.16)


def test_bad_input(checkpoints, tmp_path):
    save_raw(tmp_path, [100])
    for call, message in [
        (lambda: sweep(checkpoints, "Auto", len), "must be \"auto\" or a list.*'Auto'"),
        (lambda: sweep(checkpoints, "auto", lambda _: math.nan), "NaN for every target"),
        (lambda: sweep(checkpoints, "auto", len, step=0), "nothing to search"),
        (lambda: sweep(tmp_path, "auto", len), "nothing to search: up to step 100"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("has_raw", [False, True])
@pytest.mark.parametrize("count", [1, 2, 7, 20, 33, 90])
def test_the_search_keeps_its_budget_wherever_the_best_lies(monkeypatch, count, has_raw):
    """Of up to 33 widths it finds the best, and of more it comes within two."""
    fit = np.ones(1), np.ones(1), 0.0
    averages = [Plan(power(0.003 * (1 + i)), *fit) for i in range(count)]
    raw = [Plan(RAW, *fit)] * has_raw
    monkeypatch.setattr(_search, "_candidates", lambda run: (raw, averages))
    places = {RAW: -1000} | {each.target: i for i, each in enumerate(averages)}

    for best, slope_above in itertools.product(range(count), [0.1, 1, 10]):
        tried = []

        def losses_of(candidates, best=best, slope_above=slope_above, tried=tried):
            offsets = [places[each.target] - best for each in candidates]
            tried.extend(offsets)
            return [max(-offset, slope_above * offset) for offset in offsets]

        scored = _search.search(None, losses_of, 0.5)
        assert len(set(tried)) == len(tried) == len(scored) <= 12
        assert min(map(abs, tried)) <= (0 if count <= 33 else 2)


def marks(result):
    ax = result.plot(Figure().subplots())
    return {line.get_label(): line for line in ax.lines}, ax


def test_the_plot_marks_the_best_target_and_the_raw_weights(checkpoints):
    result = sweep(checkpoints, "auto", Distance(power_average(0.16)))
    lines, ax = marks(result)
    assert set(lines["raw weights"].get_ydata()) == {result.scores[0]}

    gamma = np.roots([1, 7, 16 - 0.16**-2, 12 - 0.16**-2]).real.max()
    mean_lag = ((np.arange(STEPS) / STEPS) ** (gamma + 1)).sum()
    star = lines["best: power(sigma_rel=0.16)"]
    np.testing.assert_allclose(star.get_xydata(), [[mean_lag, result.scores.min()]])
    assert ax.get_xlim()[0] < 0  # The raw weights' own point shows too.


def test_the_plot_does_not_pass_a_guess_off_as_the_raw_weights(snapshots):
    with pytest.warns(UserWarning, match="out of the snapshots' reach"):
        result = sweep(snapshots, [RAW, power(0.1)], Distance(PATH[-1]))
    lines, _ = marks(result)
    assert "raw weights" not in lines
    assert lines["out of reach"].get_xydata().tolist() == [[0, result.scores[0]]]


def test_a_result_prints_as_a_table(tmp_path):
    folder = track(tmp_path, range(40, STEPS + 1, 40))
    targets = [power(0.05), power(0.1), RAW]
    losses = iter([0.25, 0.125, math.nan])
    with pytest.warns(UserWarning, match="reach"):
        result = sweep(folder, targets, lambda _: {"loss": next(losses), "top": 1e3}, metric="loss")
    assert str(result) == repr(result)
    title, *lines = repr(result).splitlines()
    errors = [f"{error:.2g}" for error in result.errors]
    assert title == "Sweep at step 320"
    assert [re.split(" {2,}", line) for line in lines] == [
        ["target", "loss", "top", "rebuild error"],
        [str(targets[0]), "0.25", "1000", errors[0]],
        [str(targets[1]), "0.125", "1000", errors[1], "best"],
        [str(RAW), "nan", "1000", errors[2], "out of reach"],
    ]
